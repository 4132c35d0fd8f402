import json

from moe_autotune.export.exporter import Exporter
from moe_autotune.export.provenance import Export


class TinyExporter(Exporter):
    name = "tiny"

    @classmethod
    def engines(cls):
        return ("tiny_server",)

    def tables(self, caches):
        return {"orders.json": json.dumps([tactic.params["order"] for tactic in caches[0].tactics(self.name)])}

    def write(self, caches, folder, merge_into):
        return Export(backend=self.name, files=(folder / "orders.json",))
