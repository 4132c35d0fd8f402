"""The least that a backend in another package needs."""

from moe_autotune.backends.space import Candidates, Space, outside_choices
from moe_autotune.core.tactic import Tactic

ORDERS = ("rising", "falling")


class TinySpace(Space):
    name = "tiny"
    runner = "tiny_moe.runner:TinyRunner"
    device_kind = "cpu"
    depends_on = ("torch", "tiny-moe")

    def _unsupported(self):
        is_plain = not (self.problem.precision.quantized or self.problem.has_bias)
        return None if is_plain else "takes plain weights only"

    def default(self, tokens):
        return Tactic(self.name, {"order": ORDERS[0]})

    def candidates(self, tokens):
        return Candidates(self.default(tokens), (tuple({"order": order} for order in ORDERS),), opaque=True)

    def rejects(self, tactic, tokens):
        return outside_choices(tactic.params, {"order": ORDERS})

    def workspace_bytes(self, tokens):
        return 16 * (tokens * (self.problem.hidden_size + self.problem.up_size) + self.problem.expert_parameters)
