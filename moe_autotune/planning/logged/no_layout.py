"""The plan of a logged server that was refused, and whose experts cannot be divided as its flags ask."""

from dataclasses import dataclass
from typing import NoReturn

from moe_autotune.core.errors import LayoutError
from moe_autotune.planning.fit.reasons import Reason
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.server.kernel import Refusal


@dataclass(frozen=True, kw_only=True)
class NoLayoutPlan(ServerPlan):
    """It has refusals, and can be changed into a plan that fits. It has no problems, kernel or memory."""

    fault: str

    @property
    def _kernel_or_refusal(self) -> Refusal:
        return Refusal(self.fault)

    @property
    def _ranks(self) -> NoReturn:
        raise LayoutError(self.fault)

    def _find_reasons(self) -> list[Reason]:
        return [Reason("refused", Verdict.DOES_NOT_FIT, text) for text in self.refusals]
