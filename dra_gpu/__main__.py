from dra_gpu.cli import main

main()
