"""The slow cases, which are dealt into shares. `make test` runs the share that the commit picks.

Most are further cases of a test that emulates or compiles GPU kernels, or that starts processes.
"""

import collections
import re
import zlib

SHARES = 20
_PERIOD = 5  # a slow case is in every fifth share, and one of the slowest in a single share
_SLOWEST = "test_large_heads.py::test_on_a_gpu"
_EMULATED = r"\[(.*-)?(triton|cuda|hopper)[]-]"
_SLOW = (
    r"test_cases.py::test_table\[(triton|cuda|hopper)",
    rf"::test_random\w*{_EMULATED}",
    rf"(test_same_bits_twice|test_every_layer_gets|test_one_plan_serves)\w*{_EMULATED}",
    rf"(_changes?_no_bit|test_very_many_sequences|test_opcheck|test_ten_packs)\w*{_EMULATED}",
    rf"(test_caches.py::|test_forests.py::test_a_query|with_bad_parents|next_to_the)\w*{_EMULATED}",
    "triton/test_emulated.py|test_compile.py::test_(a_sample|every_feature|a_consumer_card)",
    "test_every_feature_at_each_head_size|test_warpgroups_in_random|test_lists_for_other",
    "test_nor_in_(compiled_code|the_hopper)|TestEachInstructionSet::test_random",
    "test_a_model_whose_graph_breaks|test_a_backbone_that_is_wrapped|test_under_compile_they_raise",
    "test_training_compiles_whole|test_kvcache.py::test_compiled|hf/test_interrupts.py",
    "test_any_order_and_no_import|test_beside_another_finder|test_memory_does_not_grow",
    "test_gpu_check.py::(test_it_rehearses|test_control_fine_tuning)",
    "test_the_demo_in_real_processes|test_sigterm_ends|test_from_git|test_in_a_shell",
    "test_stalls.py::test_(inductor|generation_with_a_static)|test_the_server_with_no_import",
    r"test_recipes.py::test_in_python\[(?!.*-lora-checkpointed-bfloat16)",
    "test_tune.py::test_(nor_|a_default_that|a_backend_that|a_hang_costs)",
    "test_none_crosses_a_boundary|test_the_recipe_for_(context|partition)|test_with_no_compiler|main_loops_are",
    r"real_head_sizes\[.*sm_|test_a_walk_up_a_chain",
    r"training/test_ranks.py.*\[3",
    "test_the_first_step_compiles_all|test_compiled_code_loads|test_ops.py::test_every_feature",
)


def share_of(commit):
    return int(commit or "0", 16) % SHARES


def dealt(items):
    """Each slow case with its shares. A function's cases go round, and its name picks the first."""
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("every_tile") or re.search("|".join(_SLOW), item.nodeid):
            function = item.nodeid.partition("[")[0]
            period = SHARES if _SLOWEST in function else _PERIOD
            first = (zlib.crc32(function.encode()) + seen[function]) % period
            yield item, range(first, SHARES, period)
            seen[function] += 1
