"""SGLang's pool of recurrent states, and those that verify a draft (its `_handle_max_mamba_cache`)."""

from collections.abc import Iterator
from dataclasses import dataclass

from moe_autotune.core.device import Device, Family
from moe_autotune.engines.sglang.attention import page_tokens
from moe_autotune.engines.sglang.deployment import BLOCK_METHODS, SglangDeployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

_REQUEST_SLOTS = {"no_buffer": 3, "extra_buffer_lazy": 4, "extra_buffer": 5}  # by the radix cache's strategy
# How the names of classes begin whose states every release keeps in the radix cache. For others some turn it off.
_QWEN_CLASSES = ("Qwen", "InternS2")
_RADIX_CLASSES = (*_QWEN_CLASSES, "NemotronH", "GraniteMoeHybrid")
_FLA_CHUNK_TOKENS, _MOST_CHUNK_TOKENS = 64, 256  # of Qwen's layers, and of Mamba's, whose config says how many
_MOST_SHARE = 1 - 1e-9  # a huge ratio would round to all of the cache
_USUAL_DRAFT_TOKENS, _NGRAM_DRAFT_TOKENS = 4, 12
_COMPACT_SHARE = 0.027  # of a slot, where a draft's token keeps only its change to the state; for heads of 128


@dataclass(frozen=True)
class StatePool:
    """It is counted in slots. One holds a sequence's state in all layers."""

    deployment: SglangDeployment
    model: Model
    device: Device
    slot_bytes: int

    @property
    def given_slots(self) -> int:
        """By flags. 0 where the pool takes a share of the cache."""
        deployment = self.deployment
        if deployment.max_mamba_cache_size:
            return deployment.max_mamba_cache_size // deployment.seqs_ranks
        return 0 if deployment.has_radix_cache else deployment.running_requests

    @property
    def fixed_bytes(self) -> int:
        """What it takes whatever the cache's size."""
        slots = self._with_drafts(self.given_slots) if self.given_slots else 0
        if not self.deployment.rules.has("drafts_in_state_pool"):
            slots += self.deployment.running_requests * self._draft_tokens
        return int(slots * self.slot_bytes)

    @property
    def arrivals_bytes(self) -> int:
        """What a decode server adds for requests that are on their way."""
        rules, arriving = self.deployment.rules, self.deployment.arriving_requests
        if not self.given_slots:
            return 0
        slots = 0 if rules.has("arrivals_in_share") else arriving * self._draft_tokens
        if rules.has("arrivals_in_state_pool"):
            slots += max(self._requests_in(self.given_slots) + arriving - self.given_slots, 0)
        return slots * self.slot_bytes

    @property
    def share(self) -> float:
        """The most that it takes of the rest."""
        ratio = self.deployment.mamba_full_memory_ratio
        return min(ratio / (1 + ratio), _MOST_SHARE)

    @property
    def least_cache_bytes(self) -> float:
        """SGLang refuses a pool that holds no request beside the padding."""
        return (1 + self._request_slots + 2 * self._priced_slots) * self.slot_bytes / self.share

    def taken_bytes(self, cache_bytes: float) -> float:
        """It prices a draft for each request that the pool could hold. Tokens get back those that never run."""
        allowed_bytes, priced_slots = cache_bytes * self.share, self._priced_slots
        if not priced_slots or cache_bytes < self.least_cache_bytes:
            return allowed_bytes
        unpadded_slots = allowed_bytes / self.slot_bytes - 1 - priced_slots
        slots = int(unpadded_slots / (1 + priced_slots / self._request_slots))
        # What compact drafts save goes to more requests first.
        requests = self._requests_in(slots)
        saved_slots = (requests + 1) * (priced_slots - self._draft_slots)
        requests += int(saved_slots / (self._request_slots + self._draft_slots))
        slots = max(slots, self._request_slots * min(requests, self.deployment.running_requests))
        return self._with_drafts(slots) * self.slot_bytes

    def _with_drafts(self, slots: int) -> float:
        """Both the slots and the drafts have one more as padding."""
        return slots + 1 + (self._requests_in(slots) + 1) * self._draft_slots

    def _requests_in(self, slots: int) -> int:
        return min(self.deployment.running_requests or slots, slots // self._request_slots)

    @property
    def _request_slots(self) -> int:
        return _request_slots(self.deployment)

    @property
    def _draft_tokens(self) -> int:
        """To verify a draft, a running request keeps a state for each of its tokens."""
        deployment, method = self.deployment, self.deployment.speculative_method
        only_prefills = deployment.disaggregation_mode == "prefill" and deployment.rules.has("prefill_without_drafts")
        if method is None or only_prefills or deployment.replays_states:
            return 0
        usual_tokens = _NGRAM_DRAFT_TOKENS if method == "ngram" else _USUAL_DRAFT_TOKENS
        return deployment.given_draft_tokens or usual_tokens

    @property
    def _priced_slots(self) -> int:
        """Of the pool's share, for one request's draft."""
        return self._draft_tokens if self.deployment.rules.has("drafts_in_state_pool") else 0

    @property
    def _draft_slots(self) -> float:
        """What that draft really takes. It is compact where Triton verifies a chain of tokens for Qwen's layers."""
        deployment = self.deployment
        is_triton = _verify_backend(deployment, self.device) == "triton"
        can_compact = deployment.rules.has("compact_draft_states") and self.model.architecture.startswith("Qwen")
        return self._priced_slots * (_COMPACT_SHARE if can_compact and is_triton and not deployment.drafts_tree else 1)


def state_refusals(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[Refusal]:
    rules, name = deployment.rules, model.architecture
    if not model.body.states:
        asks_buffer = deployment.has_radix_cache and deployment.mamba_radix_cache_strategy.startswith("extra_buffer")
        if asks_buffer and rules.has("strategy_needs_states") and not model.body.cache_gap:
            yield Refusal("This model has no states for an extra buffer.", "Remove --mamba-radix-cache-strategy.")
        return
    is_cached = name.startswith(_RADIX_CLASSES) or (name.startswith("Bailing") and rules.has("wider_extra_buffer"))
    if is_cached and (refusal := _strategy_refusal(deployment, model, device)):
        yield refusal
    if is_cached and deployment.has_radix_cache and _strategy(deployment) != "no_buffer":
        yield from _buffer_refusals(deployment, model, device)
    # Under trtllm_mha, older releases turn the radix cache off.
    keeps_cache = is_cached and deployment.has_radix_cache and deployment.attention_backend != "trtllm_mha"
    least_slots = min(_REQUEST_SLOTS.values()) if keeps_cache else 1
    if _has_fewer_slots(deployment, least_slots):
        yield Refusal("--max-mamba-cache-size is less than one request needs.", _more_slots(deployment))


def state_risks(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[str]:
    """What the plan cannot settle about the states."""
    backends = (_decode_backend(deployment, device), _verify_backend(deployment, device))
    if "flashinfer" in backends and device.has_fp4 and deployment.mamba_ssm_cache_dtype != "bfloat16":
        yield "On this GPU, FlashInfer's linear attention needs states in BF16. Give --mamba-ssm-dtype bfloat16."
    if not model.body.states:
        return
    if _has_fewer_slots(deployment, _request_slots(deployment)):
        yield f"--max-mamba-cache-size may be less than one request needs. {_more_slots(deployment)}"
    if deployment.replays_states:
        yield "The plan does not size ReplaySSM's buffers, or check what it needs of the other flags."
    has_given_slots = deployment.max_mamba_cache_size or deployment.running_requests
    is_unsized = deployment.has_radix_cache or (deployment.arriving_requests and not has_given_slots)
    if deployment.disaggregation_mode == "decode" and is_unsized:
        yield "The plan sizes a decode server's states only with --max-running-requests and no radix cache."
    if deployment.enable_pd_role_switch and deployment.disaggregation_decode_extra_slots:
        yield "With --enable-pd-role-switch, the plan may not size the states of --disaggregation-decode-extra-slots."
    method = deployment.speculative_method
    if method in BLOCK_METHODS and not deployment.given_draft_tokens:
        flag = f"--speculative-{method}-block-size"
        yield f"Each token of the draft's block takes a state, and only the draft's config says how many. Give {flag}."
    if method and deployment.speculative_adaptive:
        yield "The plan does not size the states for the longest draft of --speculative-adaptive."
    chunk_tokens = _FLA_CHUNK_TOKENS if model.architecture.startswith(_QWEN_CLASSES) else _MOST_CHUNK_TOKENS
    interval = deployment.mamba_track_interval
    if deployment.has_radix_cache and interval % max(chunk_tokens, deployment.page_size or 1):
        yield f"--mamba-track-interval {interval} may be no multiple of the cache's page, or below the model's chunk."


def _buffer_refusals(deployment: SglangDeployment, model: Model, device: Device) -> Iterator[Refusal]:
    rules, interval, page = deployment.rules, deployment.mamba_track_interval, deployment.page_size
    if page == page_tokens(deployment, model, device) and interval % page:
        cause = f"--mamba-track-interval ({interval}) is no multiple of --page-size ({page})."
        yield Refusal(cause, "Change one of them.")
    if _strategy(deployment) != "extra_buffer_lazy":
        return
    if deployment.disable_overlap_schedule or deployment.pipeline_parallel_size > 1:
        yield Refusal("The strategy extra_buffer_lazy needs the overlap schedule, and one stage.", "Use extra_buffer.")
    if not rules.has("lazy_buffer_with_drafts"):  # the checks below came with that
        return
    if deployment.disaggregation_mode == "prefill" and not rules.has("lazy_buffer_in_prefill"):
        yield Refusal("In this release, a prefill server takes no extra_buffer_lazy.", "Use extra_buffer.")
    if deployment.speculative_method == "dflash" and not rules.has("lazy_buffer_with_dflash"):
        yield Refusal("In this release, extra_buffer_lazy takes no DFLASH.", "Use extra_buffer.")


def _strategy_refusal(deployment: SglangDeployment, model: Model, device: Device) -> Refusal | None:
    rules, strategy = deployment.rules, _strategy(deployment)
    if deployment.disaggregation_mode == "decode" and rules.has("early_decode_role"):
        return None
    is_lazy = strategy == "extra_buffer_lazy" and not deployment.disable_radix_cache
    if is_lazy and deployment.speculative_num_draft_tokens and not rules.has("lazy_buffer_with_drafts"):
        return Refusal("The strategy extra_buffer_lazy takes no speculation.", "Use extra_buffer.")
    if not rules.has("extra_buffer_by_default"):
        return _old_strategy_refusal(deployment, model)
    if deployment.disable_radix_cache:
        return None
    if strategy != "no_buffer":
        refusal = Refusal(f"The strategy {strategy} needs --linear-attn-backend triton.", "Change one of them.")
        return None if deployment.linear_attn_backend == "triton" else refusal
    if deployment.mamba_radix_cache_strategy == "no_buffer" and not deployment.disable_overlap_schedule:
        return Refusal("The strategy no_buffer needs --disable-overlap-schedule.", "Give that.")
    # Under speculation, a model whose default attention has pages gets the buffer for them.
    can_buffer = deployment.mamba_radix_cache_strategy == "auto" and deployment.linear_attn_backend == "triton"
    gets_buffer = can_buffer and deployment.speculative_method and not deployment.attention_backend
    if page_tokens(deployment, model, device) > 1 and not gets_buffer:
        cause = "With these flags the radix cache keeps states under no_buffer, which takes only pages of one token."
        return Refusal(cause, "Give --disable-radix-cache, or flashinfer attention with --page-size 1.")
    return None


def _old_strategy_refusal(deployment: SglangDeployment, model: Model) -> Refusal | None:
    """Of the releases whose default is no_buffer."""
    rules, strategy, has_cache = deployment.rules, _strategy(deployment), not deployment.disable_radix_cache
    takes_buffer = model.architecture.startswith(_QWEN_CLASSES) or rules.has("wider_extra_buffer")
    if strategy != "no_buffer":
        cause = f"for {model.architecture}" if has_cache else "without the radix cache"
        refusal = Refusal(f"SGLang takes no {strategy} {cause}.", "Remove --mamba-scheduler-strategy.")
        return None if has_cache and takes_buffer else refusal
    if deployment.linear_attn_decode_backend == "flashinfer" and not rules.has("no_buffer_on_flashinfer"):
        return Refusal("Under no_buffer, this release has no --linear-attn-decode-backend flashinfer.", "Remove it.")
    if has_cache and deployment.speculative_method:
        other = " or --mamba-scheduler-strategy extra_buffer" if takes_buffer else ""
        cause = "This release does not speculate while its radix cache keeps states under no_buffer."
        return Refusal(cause, f"Give --disable-radix-cache{other}.")
    return None


def _strategy(deployment: SglangDeployment) -> str:
    """How the radix cache keeps states."""
    if deployment.mamba_radix_cache_strategy in _REQUEST_SLOTS:
        return deployment.mamba_radix_cache_strategy
    wants_buffer = not deployment.disable_overlap_schedule or (deployment.page_size or 1) > 1
    gets_buffer = deployment.rules.has("extra_buffer_by_default") and deployment.linear_attn_backend == "triton"
    return "extra_buffer" if wants_buffer and gets_buffer else "no_buffer"


def _request_slots(deployment: SglangDeployment) -> int:
    if not deployment.has_radix_cache:
        return 1
    strategy = _strategy(deployment)
    saves_one = strategy == "extra_buffer" and deployment.disable_overlap_schedule
    return _REQUEST_SLOTS[strategy] - saves_one


def _has_fewer_slots(deployment: SglangDeployment, slots: int) -> bool:
    given = deployment.max_mamba_cache_size
    return given is not None and given // deployment.seqs_ranks < slots


def _more_slots(deployment: SglangDeployment) -> str:
    return f"Give at least {_request_slots(deployment) * deployment.seqs_ranks}."


def _decode_backend(deployment: SglangDeployment, device: Device) -> str:
    takes_flashinfer = device.family is Family.BLACKWELL and deployment.mamba_ssm_cache_dtype == "bfloat16"
    usual = "flashinfer" if takes_flashinfer else deployment.linear_attn_backend
    return deployment.linear_attn_decode_backend or usual


def _verify_backend(deployment: SglangDeployment, device: Device) -> str:
    usual = "flashinfer" if _decode_backend(deployment, device) == "flashinfer" else "triton"
    return deployment.linear_attn_verify_backend or usual
