"""torch's process groups, with no NCCL. Those for devices become torch's fake ones, and those for hosts stay gloo's.

Under REHEARSE_ONE_RANK=1 all are fake, and the process plays one rank as if the others were its twins.
"""

import os

import torch.distributed as dist

IS_ONE_RANK = os.environ.get("REHEARSE_ONE_RANK") == "1"
_init_process_group, _new_group = dist.init_process_group, dist.new_group


def attach(_torch):
    dist.init_process_group = _init_group
    dist.new_group = _make_group
    dist.all_to_all_single = lambda *_, **__: None  # the fake one crashes on device memory
    if IS_ONE_RANK:
        dist.all_gather_object = _gather_twins
        dist.broadcast_object_list = lambda *_, **__: None


def _init_group(backend=None, **options):
    from torch.testing._internal.distributed.fake_pg import FakeStore  # which also registers the backend

    if IS_ONE_RANK:
        return _init_process_group("fake", store=FakeStore(), rank=options["rank"], world_size=options["world_size"])
    return _init_process_group("gloo", **_without_nccl(options))


def _make_group(ranks=None, backend=None, **options):
    is_real = backend == "gloo" and not IS_ONE_RANK
    return _new_group(ranks, backend="gloo" if is_real else "fake", **_without_nccl(options))


def _without_nccl(options):
    return {name: value for name, value in options.items() if name not in ("pg_options", "device_id")}


def _gather_twins(gathered, own, group=None):
    gathered[:] = [own] * len(gathered)
