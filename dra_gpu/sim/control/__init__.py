"""Everything that can be done to a simulated machine from outside. `gpu` is a minor number or a UUID."""

from dra_gpu.sim.control.admin import (
    load_driver,
    mig,
    mig_off,
    reboot,
    remove,
    reset,
    restore,
    set_confidential,
    set_fabric,
    set_fabric_ready,
    set_identity,
    set_lists_unattached,
    set_persistence,
    set_remap_fields_under_mig,
    set_reset,
    set_virtualization,
    swap_minors,
    unload_driver,
    upgrade_driver,
)
from dra_gpu.sim.control.inject import (
    add_ecc_errors,
    add_process,
    clear_faults,
    corrupt_results,
    fail,
    hang,
    lose,
    missing,
    remove_processes,
    set_readings,
    set_recovery_action,
    set_time_slicing_supported,
    slow,
    xid,
)
from dra_gpu.sim.control.iommu import (
    add_iommu,
    add_pci_function,
    pci_driver,
    remove_vfio_module,
    set_iommu_group,
    set_vfio_at_boot,
)
from dra_gpu.sim.control.observe import attached, settings_history, show, uuid_of
