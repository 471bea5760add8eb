"""The model types whose packed batches match their examples run alone.

`python -m tools.model_matrix --write-types` writes this file.
"""

_NAMES = """
afmoe albert apertus apertus1p5_text arcee aria_text axk1 beam bert bert-generation biogpt bitnet
codegen cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3
diffllama distilbert dots1 electra emu3_text_model ergo ernie ernie4_5 ernie4_5_moe esm esmc
eurobert exaone exaone4 exaone_moe falcon flex_olmo flint gemma gemma2 gemma3_text gemma3n_text
gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss
gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared gte helium hrm_text
hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe
jina_embeddings_v3 kolibri1 laguna llama llama4_text longcat_flash mellum mimo_v2_flash minicpm3
minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama_text_model
modernbert modernbert-decoder moshi nanochat nemotron neomme nomic_bert olmo olmo2 olmo3 olmoe opt
paddleocr_vl_text param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl_text
qwen2_moe qwen2_vl_text qwen3 qwen3_moe qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text roc_bert
sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 ultrabert vaultgemma whisper
youtu
"""
PACKING_TYPES = frozenset(_NAMES.split())
