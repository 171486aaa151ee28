"""Reading Prometheus's text format in tests."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

MONITORING = Path(__file__).parents[1] / "deploy/helm/dra-gpu/monitoring"


class Scrape:
    def __init__(self, text):
        self.text = text
        self.types = dict(re.findall(r"^# TYPE (\S+) (\S+)$", text, re.M))
        # Without their headings, because the parser renames a counter that does not end in _total.
        bare = re.sub(r"^#.*\n", "", text, flags=re.M)
        self.samples = [sample for family in text_string_to_metric_families(bare) for sample in family.samples]

    def find(self, name, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def value(self, name, **labels):
        (sample,) = self.find(name, **labels)
        return sample.value

    def column(self, name, *labels):
        """These labels of each series, with its value."""
        return sorted((*(sample.labels.get(label) for label in labels), sample.value) for sample in self.find(name))
