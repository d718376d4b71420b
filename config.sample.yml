# Copy this to config.yml in the directory where you start kodkod. Every value shown is the default,
# and a blank value means the default too. Each key is also a flag (--max-seq-len 8192) and a
# variable (TABBY_MODEL_MAX_SEQ_LEN=8192). See docs/configuration.md.

network:
  # The address to listen on. 0.0.0.0 serves other machines too.
  host: 127.0.0.1

  # The port to listen on. 0 takes any free one, and prints it.
  port: 5000

  # true answers requests that carry no API key. Otherwise the keys are those in api_tokens.yml.
  disable_auth: false

  # Seconds between the comments that keep a quiet stream open through proxies. 0 sends none.
  sse_ping_interval: 15

model:
  # The folder that holds model folders. Put a path with backslashes in single quotes.
  model_dir: models

  # A folder under model_dir, the path of a folder, or a Hugging Face id (org/name or org/name@branch).
  # If blank, a small chat model is downloaded and converted into model_dir, once.
  model_name:

  # The branch, tag or commit of a Hugging Face id. EXL2 and EXL3 repositories have a branch per bitrate.
  revision:

  # A chat template to use instead of the model's default: templates/NAME.jinja in the working
  # directory, or one of the model's named templates.
  prompt_template:

  # The most tokens in a prompt and its reply together. Blank or -1 takes the model's own length,
  # or less if memory is short.
  max_seq_len:

  # Tokens of key-value cache, which all running requests share. Blank makes it max_seq_len.
  cache_size:

  # How the cache is stored: FP16, Q8, Q6, Q4, or key and value bits from 2 to 8, such as 8,4.
  cache_mode: FP16

  # The most prompt tokens to read in one step. Less needs less memory, and holds up other streams less.
  chunk_size: 2048

  # The most replies to generate at once. Others wait their turn.
  max_batch_size: 32

  # The devices to put layers on, in order, such as [cuda:0, cuda:1] or [cpu].
  # If empty, the NVIDIA GPUs are used, or the CPU where there is none.
  devices: []

  # GB to use on each device, such as [20, 23.5]. If empty, gpu_split_auto decides.
  gpu_split: []

  # Spread the model over the GPUs by their free memory. false, with no gpu_split, uses the first only.
  gpu_split_auto: true

  # MB that the automatic split leaves free on each GPU. The last number also covers later GPUs.
  autosplit_reserve: [96]

  # tuned, portable (plain Triton), reference (PyTorch), or auto. On a GPU, auto takes the first of
  # these that passes a check at load; on a CPU it takes reference.
  kernels: auto
