# Two arms of one's own, each against a matched control, on questions from Natural Questions. See docs/findings.md.
#
#   diffattn retrofit --config examples/arms.yaml
source: HuggingFaceTB/SmolLM2-135M
output: arms
data: nq-train.jsonl
control: true
seeds: 2
arms:
  late: {layers: 20-29}
  wide: {variant: shared, lora_rank: 32}

# Short enough for a CPU.
max_steps: 40
batch_size: 1
pack_len: 512
save_every: 10
held_out_examples: 48
tasks: [perplexity]
samples: 2
ablation: false
