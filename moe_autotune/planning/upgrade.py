"""What changes for one command between two releases of its engine."""

from dataclasses import dataclass

from moe_autotune.planning.fit.reasons import Reason
from moe_autotune.planning.plan import ServerPlan


@dataclass(frozen=True)
class Upgrade:
    before: ServerPlan
    after: ServerPlan

    @property
    def broken_flags(self) -> list[str]:
        """As sentences: flags that now stop the server or mean something else, and variables that it has dropped."""
        old, new = self.before.job, self.after.job
        refused = [each.reason for key, each in new.flag_refusals.items() if key not in old.flag_refusals]
        misread = [text for text in new.surprises if text not in old.surprises]
        is_read = old.engine.releases.has_variable
        retired = [
            f"It no longer reads {name}."
            for name in new.variables
            if is_read(old.deployment.release, name) and not is_read(new.deployment.release, name)
        ]
        return [*refused, *misread, *retired]

    @property
    def new_reasons(self) -> list[Reason]:
        """Those of the later plan, other than of its flags, of a kind or a gravity that the earlier one lacks."""
        of_flags = [each.reason for each in self.after.job.flag_refusals.values()]
        earlier = {_essence(reason) for reason in self.before.reasons}
        return [each for each in self.after.reasons if _essence(each) not in earlier and each.text not in of_flags]

    @property
    def kept_kernel(self) -> str | None:
        """The earlier kernel, if the later release runs another and can still be told to run that one."""
        old, new = self.before.kernel, self.after.kernel
        is_changed = old and new and old.checked and old.name != new.name
        return old.name if old and is_changed and old.name in self.after.kernels.accepted else None


def _essence(reason: Reason) -> tuple[str, ...]:
    """The sizes in a reason of memory always differ a little."""
    return (reason.text,) if reason.kind in ("refused", "release") else (reason.kind, reason.verdict)
