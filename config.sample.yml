# Copy this to config.yml in the directory where you start kodkod. Every value shown is the default,
# and a blank value means the default too. Each key is also a flag (--max-seq-len 8192) and a
# variable (TABBY_MODEL_MAX_SEQ_LEN=8192). See docs/reference/configuration.md.

network:
  # The address to listen on. 0.0.0.0 serves other machines too.
  host: 127.0.0.1

  # The port to listen on. 0 takes any free one, and prints it.
  port: 5000

  # true answers requests that carry no API key. Otherwise the keys are those in api_tokens.yml.
  disable_auth: false

  # Web origins that may call the server, such as ['http://localhost:8000']. If empty, any may
  # while keys are required, and none may while disable_auth is true.
  allowed_origins: []

  # true puts the traceback of a server fault in its reply.
  send_tracebacks: false

  # Seconds between the pings that keep a quiet stream open through proxies. 0 sends none.
  sse_ping_interval: 15

  # The largest request body, in MB. A larger one gets 413.
  max_body_mb: 64

  # The most replies that may be under way or waiting. A request past that gets 429.
  max_queued_requests: 1024

  # Seconds that SIGTERM gives open requests to finish. Ctrl-C stops at once.
  drain_seconds: 30

logging:
  # DEBUG, INFO, WARNING, ERROR or CRITICAL.
  log_level: INFO

  # text, or json for one object on each line.
  log_format: text

  # true logs each prompt.
  log_prompt: false

  # true logs each request's sampling settings.
  log_generation_params: false

  # true logs each request's headers, without keys, and its body.
  log_requests: false

  # The same, for chat requests only.
  log_chat_completion_requests: false

model:
  # The folder that holds model folders and GGUF files. Put a path with backslashes in single quotes.
  model_dir: models

  # A folder or GGUF file under model_dir, the path of one, or a Hugging Face id: org/name, org/name@branch,
  # or for a GGUF org/name:Q4_K_M.
  # If blank and model_dir is empty, a small chat model is downloaded and converted into it, once.
  # With other models there, or with inline_model_loading, the server starts with none loaded.
  model_name:

  # The branch, tag or commit of a Hugging Face id. EXL2 and EXL3 repositories have a branch per bitrate.
  revision:

  # true lets a request with the admin key load the model that it names.
  inline_model_loading: false

  # Unload the model after this many seconds without a request, and load it again for the next. 0 is off.
  idle_unload_seconds: 0

  # Restart an engine that has work but makes no progress for this many seconds.
  # Blank is 120, or 1800 if part of the model is on the CPU.
  stall_timeout:

  # true lists dummy_model_names among the models, for clients that insist on certain names.
  use_dummy_models: false

  # Names that stand for the loaded model.
  dummy_model_names: [gpt-3.5-turbo]

  # The keys below are for the start-up model. Those named here, such as [max_seq_len, cache_mode],
  # also apply to models that are loaded later, as devices, kernels and int8_prefill always do.
  use_as_default: []

  # The most tokens in a prompt and its reply together. Blank or -1 takes the model's own length,
  # or less if memory is short.
  max_seq_len:

  # Tokens of key-value cache, which all running requests share. Blank is max_seq_len and most of a card's spare
  # memory, and auto takes all that is left. `kodkod plan` shows what fits.
  cache_size:

  # How the cache is stored: FP16, Q8, Q6, Q4, or key and value bits from 2 to 8, such as 8,4.
  # Blank is FP16, or Q8 if the context needs that.
  cache_mode:

  # The most prompt tokens to read in one step. Less needs less memory, and holds up other streams less.
  # Blank is 2048, or less if the context needs that.
  chunk_size:

  # The most replies to generate at once. Others wait their turn. Blank is 32, or fewer if the context needs that.
  max_batch_size:

  # Three ways to reach past the length that a model was trained for. 1 leaves it as its config.json says.
  # Linear scaling, for a model that was tuned with it. Positions are divided by this.
  rope_scale: 1.0

  # NTK scaling, which raises RoPE's base. auto takes what max_seq_len needs.
  rope_alpha: 1.0

  # YaRN's factor, such as 4 for four times the context.
  rope_yarn: 1.0

  # The devices to put layers on, in order, such as [cuda:0, cuda:1] or [cpu].
  # If empty, the NVIDIA GPUs are used, or the CPU where there is none.
  devices: []

  # GB to use on each device, such as [20, 23.5]. If empty, gpu_split_auto decides.
  gpu_split: []

  # Spread the model over the GPUs by their free memory. false, with no gpu_split, uses the first only.
  gpu_split_auto: true

  # MB that the automatic split leaves free on each GPU. The last number also covers later GPUs.
  autosplit_reserve: [96]

  # Layers to put on GPUs. The others, and their cache, stay on the CPU. auto takes as many as fit. Empty is all.
  gpu_layers:

  # In a mixture of experts, the first so many layers with experts keep those on the CPU.
  cpu_moe_offload_layers: 0

  # Share every layer between the devices, in the proportions of gpu_split, so that they work at the
  # same time. Otherwise they hold whole layers and take turns.
  tensor_parallel: false

  # Seconds without progress or a sign of life, after which the devices' processes are restarted.
  tensor_parallel_timeout: 30

  # To use GPUs of other machines too: this machine's address, such as 192.168.1.10:29500.
  tensor_parallel_address:

  # The secret that those machines need a copy of. The server creates the file if it is missing.
  tensor_parallel_secret_file: tensor_parallel.secret

  # And how many devices those machines add, with `kodkod join`.
  tensor_parallel_remote_ranks: 0

  # tuned, portable (plain Triton), reference (PyTorch), or auto. On a GPU, auto takes the first of
  # these that passes a check at load; on a CPU it takes the CPU's own kernels.
  kernels: auto

  # Let a GPU multiply many rows by EXL3 weights of up to 4.5 bits in int8, where that is faster.
  # It is slightly lossy; `kodkod eval` measures by how much.
  int8_prefill: true

  # A chat template to use instead of the model's default: templates/NAME.jinja in the working
  # directory, or one of the model's named templates.
  prompt_template:

  # Template variables that a request may override, such as {enable_thinking: false}.
  template_vars_default: {}

  # Template variables that override a request's.
  template_vars_force: {}

  # true forces the template variable enable_thinking on.
  force_enable_thinking: false

  # Whether thoughts are returned apart, as reasoning_content. If blank, the template decides.
  reasoning:

  # The text that opens thoughts, such as <think>. If blank, it is taken from the template.
  reasoning_start_token:

  # The text that closes them.
  reasoning_end_token:

  # Whether a reply begins inside thoughts: always, never, or auto to look at the prompt's end.
  start_in_reasoning: auto

  # false leaves a tool call inside thoughts as text.
  tool_calls_in_reasoning: true

  # The most tokens of thought, unless a request says otherwise. Blank or -1 is no limit.
  reasoning_budget_tokens:

  # Text to end thoughts with when the budget cuts them.
  reasoning_budget_message:

  # How the model writes tool calls, such as hermes. If blank, it is taken from the template.
  tool_format:

draft_model:
  # What guesses tokens for the model to verify, so that replies come sooner. model takes a draft model if one is
  # named below, and otherwise lookup in the context, with the model's MTP head if it has one.
  # mtp insists on that head, ngram is lookup alone, and disabled turns drafting off.
  draft_mode: model

  # The folder that holds draft models.
  draft_model_dir: models

  # A small model with the same vocabulary: a folder or GGUF file under draft_model_dir, or a full path.
  draft_model_name:

  # How the draft model's cache is stored, as for cache_mode.
  draft_cache_mode: FP16

  # The draft model's rope_scale.
  draft_rope_scale: 1.0

  # Its rope_alpha.
  draft_rope_alpha: 1.0

  # Its rope_yarn.
  draft_rope_yarn: 1.0

  # GB for the draft model on each device. If empty, it goes on the model's first device.
  draft_gpu_split: []

  # The most tokens in a draft. Blank is 15, or 7 for a draft model, or 4 without dynamic_draft.
  draft_num_tokens:

  # Draft only as many tokens as is measured to pay, which may be none. false always drafts the most.
  dynamic_draft: true

  # The fewest tokens that an n-gram lookup must match.
  ngram_match_min: 2

sampling:
  # A sampler preset: sampler_overrides/NAME.yml in the working directory.
  override_preset:

lora:
  # The folder that holds LoRA folders.
  lora_dir: loras

  # LoRAs for the start-up model, such as [{name: my-lora, scaling: 1.0}].
  loras: []

embeddings:
  # The folder that holds embedding models.
  embedding_model_dir: models

  # An embedding model to load at start.
  embedding_model_name:

  # A cross-encoder to load at start, from the same folder. Without one, the language model reranks.
  rerank_model_name:

  # cpu, cuda, or auto for a GPU if there is one.
  embeddings_device: cpu

memory:
  # MB of system memory that keep what the cache evicts. 0 is off.
  # Blank takes up to a quarter of what is free, and at most 16 GB.
  sysmem_kv_cache:

  # MB for the evicted states of a recurrent model. Blank takes half of sysmem_kv_cache.
  sysmem_recurrent_cache:

developer:
  # true answers in one piece even when a request asks for a stream.
  disable_request_streaming: false
