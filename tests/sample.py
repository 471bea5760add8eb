"""Which tests are marked `exhaustive`: `make test` leaves them to `make test-exhaustive`.

Most are further cases of a test that emulates or compiles GPU kernels. They take half the time.
"""

import collections
import re

_EMULATED = r"\[(.*-)?(triton|cuda|hopper)[]-]"
# Of each function's cases that match, `make test` runs one in this many, or with 0, none.
_ONE_IN = {
    r"test_cases.py::test_table\[(triton|cuda-turing)": 5,
    rf"::test_random\w*{_EMULATED}": 7,
    rf"(test_same_bits_twice|test_every_layer_gets|test_one_plan_serves)\w*{_EMULATED}": 5,
    rf"(_changes?_no_bit|test_very_many_sequences|test_opcheck|test_ten_packs)\w*{_EMULATED}": 3,
    rf"(test_caches.py::|test_forests.py::test_a_query)\w*{_EMULATED}": 3,
    "test_a_sample_of_the_tile_table": 5,
    "triton/test_emulated.py|test_compile.py::test_(every_feature|a_consumer_card)": 3,
    "test_every_feature_at_each_head_size|test_warpgroups_in_random|test_lists_for_other": 3,
    "test_nor_in_compiled_code|TestEachInstructionSet::test_random": 3,
    "test_training_compiles_whole|test_kvcache.py::test_compiled": 3,
    "test_any_order_and_no_import|test_beside_another_finder|test_memory_does_not_grow": 4,
    r"test_gpu_check.py::.*(test_it_rehearses|test_control_fine_tuning)|bad_parents\[triton": 0,
    "test_the_demo_in_real_processes|test_sigterm_ends|test_from_git|test_in_a_shell": 0,
    "test_stalls.py::test_(inductor|generation_with_a_static)|test_the_server_with_no_import": 0,
}


def exhaustive(items):
    seen = collections.Counter()
    for item in items:
        step = next((n for x, n in _ONE_IN.items() if re.search(x, item.nodeid)), 1)
        if item.get_closest_marker("every_tile"):
            continue
        function = item.nodeid.partition("[")[0], step
        if not step or seen[function] % step:
            yield item
        seen[function] += 1
