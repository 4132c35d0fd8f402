"""SGLang's pool of recurrent states, and those that verify a draft (its `_handle_max_mamba_cache`)."""

from dataclasses import dataclass

from moe_autotune.core.device import Device, Family
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.server.model import Model

_SLOTS_WITH_PREFIX_CACHE = 5  # for each request, at most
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
        return deployment.running_requests if deployment.disable_radix_cache else 0

    @property
    def fixed_bytes(self) -> int:
        """What it takes whatever the cache's size."""
        slots = self._with_drafts(self.given_slots) if self.given_slots else 0
        if not self.deployment.rules.has("drafts_in_state_pool"):
            slots += self.deployment.running_requests * self._draft_tokens
        return int(slots * self.slot_bytes)

    @property
    def share(self) -> float:
        """The most that it takes of the rest."""
        ratio = self.deployment.mamba_full_memory_ratio
        return ratio / (1 + ratio)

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
        return min(self.deployment.running_requests, slots // self._request_slots)

    @property
    def _request_slots(self) -> int:
        return 1 if self.deployment.disable_radix_cache else _SLOTS_WITH_PREFIX_CACHE

    @property
    def _draft_tokens(self) -> int:
        """To verify a draft, a running request keeps a state for each of its tokens."""
        deployment, method = self.deployment, self.deployment.speculative_method
        only_prefills = deployment.disaggregation_mode == "prefill" and deployment.rules.has("prefill_without_drafts")
        if method is None or only_prefills:
            return 0
        usual_tokens = _NGRAM_DRAFT_TOKENS if method == "ngram" else _USUAL_DRAFT_TOKENS
        return deployment.speculative_num_draft_tokens or usual_tokens

    @property
    def _priced_slots(self) -> int:
        """Of the pool's share, for one request's draft."""
        return self._draft_tokens if self.deployment.rules.has("drafts_in_state_pool") else 0

    @property
    def _draft_slots(self) -> float:
        """What that draft really takes. It is compact where Triton verifies a chain of tokens for Qwen's layers."""
        deployment = self.deployment
        is_chain = deployment.speculative_method != "ngram" and deployment.speculative_eagle_topk == 1
        takes_flashinfer = self.device.family is Family.BLACKWELL and deployment.mamba_ssm_cache_dtype == "bfloat16"
        can_compact = deployment.rules.has("compact_draft_states") and self.model.architecture.startswith("Qwen")
        return self._priced_slots * (_COMPACT_SHARE if can_compact and is_chain and not takes_flashinfer else 1)
