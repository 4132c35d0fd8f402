"""The advice's wording, which the screen and the page share."""

from collections.abc import Iterator

from moe_autotune.advice.command import PLACEHOLDER, shell_line
from moe_autotune.advice.record import Advice, Row, Shipment, Size, Status, Timing
from moe_autotune.core.units import counted, format_bytes, format_latency

_STATUS_WORDS = {Status.SAME: "within the noise", Status.NOT_TIMED: "not timed", Status.BARRED: "not advised"}


def heading(advice: Advice) -> str:
    return f"{advice.engine}'s MoE kernels for {advice.model} on {advice.measured_with.device.name}"


def kernel_lines(advice: Advice) -> Iterator[str]:
    """What stands below the table of kernels."""
    text = "Each time is for one MoE layer, with that many tokens in the step."
    if not all(size.is_shown for size in advice.sizes):
        text += f" All {len(advice.sizes)} buckets were timed, and some are shown."
    if not all(size.matters for size in advice.sizes):
        text += " Sizes in brackets are left out of the gain."
    if any(row.gain and not row.is_retimed for row in advice.kernels):
        text += " A gain after ~ was not timed again in turns with the baseline."
    yield text
    if ran := [f"{row.label}: {' and '.join(row.classes)}" for row in advice.kernels if row.classes]:
        yield f"What ran: {'; '.join(ran)}."
    yield from reason_lines(advice, refused=False)


def kernel_cells(advice: Advice) -> list[dict[str, str]]:
    """A row for each kernel that the engine accepts."""
    rows = []
    for row in advice.kernels:
        if row.status is Status.REFUSED:
            continue
        times = {timing.tokens: format_latency(timing.layer_us) for timing in row.timings}
        cells = {"Kernel": row.label}
        cells |= {_size_heading(size): times.get(size.tokens, "") for size in advice.sizes if size.is_shown}
        cells["Gain"] = f"{'' if row.is_retimed else '~'}{row.gain:.2f}x" if row.gain else ""
        cells["Least gain"] = _least_gain(row, advice)
        cells["Status"] = "advised" if row == advice.advised else _STATUS_WORDS.get(row.status, row.status.value)
        rows.append(cells)
    return rows


def reason_lines(advice: Advice, *, refused: bool) -> list[str]:
    rows = [row for row in advice.kernels if row.reason and (row.status is Status.REFUSED) == refused]
    return [f"{row.label}: {row.reason.rstrip('.')}." for row in rows]


def step_cells(advice: Advice) -> list[dict[str, str]]:
    """The advised kernel beside the baseline, or else the baseline alone."""
    row = advice.advised or advice.kernels[0]
    shown = {size.tokens for size in advice.sizes if size.is_shown}
    return [_step_cells(timing, advice.moe_layers) for timing in row.timings if timing.tokens in shown]


def kv_cache_line(row: Row) -> str:
    change_bytes, change_tokens = row.kv_cache_change_bytes, row.kv_cache_change_tokens
    if change_bytes is None:
        return "KV cache: this model's cannot be worked out."
    if not change_bytes:
        return "KV cache: no change, by the plan's estimate."
    tokens = f", which is {abs(change_tokens):,} tokens" if change_tokens else ""
    verb = "gains" if change_bytes > 0 else "loses"
    return f"KV cache: {verb} {format_bytes(abs(change_bytes))} on each GPU{tokens}, by the plan's estimate."


def commands(advice: Advice, *, for_terminal: bool = False) -> dict[str, str]:
    """What to paste, each under its heading. Only a terminal gets the whole command, which may hold secrets."""
    row = advice.advised
    if row is None:
        return {}
    shipment = advice.shipment or Shipment()
    whole = advice.whole_command if for_terminal else None
    if shipment.patch_command:
        found = {"Patch your file:": shipment.patch_command, "Check the patched file:": shipment.verify_command}
    else:
        found = {"Check it first, in the serving image:": advice.verify_command}
        if whole or (advice.command and PLACEHOLDER not in advice.command):
            found["Serve with:"] = whole or advice.command
        else:
            found["Set for the server:"] = shell_line([f"{name}={value}" for name, value in row.environment.items()])
            found["Add to the serve command:"] = shell_line(row.flags)
            found["Or serve with this, once each YOUR_ variable holds your own value:"] = advice.command
    if shipment.config_map:
        apply = shell_line(["kubectl", "apply", "--server-side", "-f", shipment.config_map])
        found["Before you deploy, give the cluster the results:"] = apply
    if shipment.patch_command:
        found["Or serve with:"] = whole
    return {title: line for title, line in found.items() if line}


def _least_gain(row: Row, advice: Advice) -> str:
    deciding = {size.tokens for size in advice.sizes if size.matters}
    gains = [(timing.gain, timing.tokens) for timing in row.timings if timing.gain and timing.tokens in deciding]
    return "{:.2f}x at {:,}".format(*min(gains)) if gains else ""


def _size_heading(size: Size) -> str:
    text = f"{size.phase.capitalize()} {size.tokens:,}"
    return text if size.matters else f"({text})"


def _step_cells(timing: Timing, moe_layers: int) -> dict[str, str]:
    def change(factor: int) -> str:
        after = format_latency(timing.layer_us * factor)
        return f"{format_latency(timing.baseline_layer_us * factor)} -> {after}" if timing.baseline_layer_us else after

    cells = {
        "Phase": timing.phase.value,
        "Tokens": f"{timing.tokens:,}",
        "Per layer": change(1),
        f"Per step ({counted(moe_layers, 'MoE layer')})": change(moe_layers),
    }
    return cells | ({"Gain": f"{timing.gain:.2f}x"} if timing.gain else {})
