"""What to write in place of a flag that a command lacks, such as one from ExLlama's, llama.cpp's or vLLM's guides."""

import difflib
import re
from collections.abc import Collection

# Each piece of advice, with the flags that it is for. A command gets it only if it has the flags that it names.
_LOADING = {
    "Give the model as MODEL, with no flag before it.": "-m --model --model-path -hf -hfr --hf-repo",
    "Give the model as MODEL. --model-dir is for a folder of models.": "--model_dir",
    "Give the model's folder as MODEL.": "--model-dir",
    "Use --max-seq-len.": "-c -l --ctx-size --n-ctx --length --max-model-len --context-length",
    "Use --context.": "-c -p --ctx-size --n-prompt",
    "Use --length.": "-c -el --ctx-size --eval-length",
    "Use --rows.": "-er --eval-rows --chunks",
    "Use --text.": "-f -ed --file --eval-dataset",
    "Use --cache-size.": "-cs",
    "Use --cache-mode Q4.": "-cq4 --cache-q4 --cache-4bit",
    "Use --cache-mode Q6.": "-cq6 --cache-q6",
    "Use --cache-mode Q8.": "-cq8 -c8 --cache-q8 --cache-8bit",
    "Use --cache-mode, with Q4, Q6, Q8, or key and value bits such as 8,4.": (
        "-cq -ctk -ctv --cache-quant --cache-type --cache-type-k --cache-type-v --kv-cache-dtype"
    ),
    "Use --gpu-layers.": "-ngl --ngl --n-gpu-layers",
    "Use --cpu-moe-offload-layers, with a number.": "-cmoe -ncmoe -ot --cpu-moe --n-cpu-moe --override-tensor",
    "Use --gpu-split, with the GB for each GPU, such as 20,24.": "-gs -ts --tensor-split --gpu-memory-utilization",
    "Use --devices, such as cuda:0,cuda:1.": "-dev -mg --device --main-gpu",
    "Use --tensor-parallel.": "-tp -sm --tensor-p --tensor-parallel-size --split-mode",
    "Use --max-batch-size.": "-np --parallel --max-num-seqs",
    "Use --batch.": "-npl -np --parallel",
    "Use --chunk-size.": "-b -ub -chunk --batch-size --ubatch-size --max-num-batched-tokens",
    "Use --rope-scale, which stretches the context by its factor.": "-rs --compress-pos-emb --rope-freq-scale",
    "Use --rope-alpha, a factor that raises the base.": "-ra --alpha-value --rope-freq-base",
    "Use --rope-yarn or --rope-scale, with the factor.": "-ry --rope-scaling --yarn-orig-ctx",
    "Use --draft-model-name.": "-dm -md --model-draft --draft-model",
    "Use --draft-mode ngram.": "-ngram --ngram-decoding",
    "Use --draft-num-tokens.": "--draft --draft-max --draft-n --num-speculative-tokens",
    "Use --loras NAME or NAME:SCALING.": "--lora --lora-scaled --lora-modules",
    "Use --prompt-template NAME, for templates/NAME.jinja.": "-mode --mode --chat-template --chat-template-file",
    "Use --template-vars-default.": "--chat-template-kwargs",
    "Use --reasoning true or false.": "--reasoning-format",
    "Use --reasoning-budget-tokens.": "--reasoning-budget",
    "Use --tool-format, or leave it to be detected.": "--tool-call-parser --enable-auto-tool-choice",
    "Use --use-dummy-models with --dummy-model-names.": "-a --alias --served-model-name",
    "Use --embedding-model-name.": "--embedding --embeddings",
    "Use --host 0.0.0.0.": "--listen",
    "Use --log-level DEBUG.": "-v --verbose",
    "Keys are in api_tokens.yml, unless --disable-auth is given.": "--api-key --api-key-file --admin-key",
    "Send samplers with each request, or name a file of them with --override-preset.": (
        "-temp -topk -topp -repp -n -s --temp --temperature --top-k --top-p --min-p --repeat-penalty --n-predict --seed"
    ),
    "Set the variable OMP_NUM_THREADS.": "-t --threads",
    "It is not needed. Remove it.": "-fa -cb -ngld --flash-attn --jinja --cont-batching --no-mmap --mlock --metrics",
}
_CONVERTING = {
    "Use -i or --input.": "-m --in-dir --model --model-dir --input-dir",
    "Use -o or --output.": "--out-dir --outfile --output-dir",
    "Use -o or --output for the finished model. No working folder is needed.": "-cf -w --compile-full --work-dir",
    "Use -b or --bits.": "--bpw --outtype",
    "Use -c or --calibration, with a text file, or leave it out.": "--cal-dataset --imatrix",
    "Use --device.": "-d --devices",
    "Run the same command again to go on, or remove the output to start over.": "-r -nr --resume --no-resume",
    "kodkod chooses this itself. Remove it.": (
        "-om -l -ml -mr -cr -cc -cb -cpi -ss --output-measurement --measurement --length --dataset-rows "
        "--measurement-length --measurement-rows --cal-rows --cal-cols --codebook --checkpoint-interval --shard-size"
    ),
}
_DOWNLOADING = {
    "Use --model-dir for the parent folder, and --folder-name for the new one.": (
        "-o --local-dir --output --output-dir --out-dir --cache-dir"
    ),
    "Use --revision.": "-b --branch",
    "Give the repository as REPO, with no flag before it.": "-m -hf --model --repo --repo-id --hf-repo",
    "Use --token.": "--hf-token",
    "It is not needed. Remove it.": "--local-dir-use-symlinks --resume-download",
}
_BY_COMMAND = {"convert": _CONVERTING, "download": _DOWNLOADING, "doctor": {}}


def known_advice(command: str, own: Collection[str], flag: str) -> str | None:
    """The advice for another program's flag, if there is any. `own` are the flags of this command."""
    for advice, flags in _BY_COMMAND.get(command, _LOADING).items():
        if {flag, flag.replace("_", "-")} & set(flags.split()) and set(re.findall(r"--[a-z-]+", advice)) <= set(own):
            return advice
    return None


def advice_for(command: str, own: Collection[str], flag: str) -> str:
    if advice := known_advice(command, own, flag):
        return advice
    spelled = "--" + flag.lstrip("-").replace("_", "-").lower()
    close = difflib.get_close_matches(spelled, own, n=1, cutoff=0.8) if flag.startswith("-") else []
    return f"Did you mean {close[0]}?" if close else f"See: kodkod {command} --help"
