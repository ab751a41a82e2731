# A run that is large enough to settle whether a retrofit reads long, noisy contexts better. We have not run it.
#
#   diffattn retrofit --config examples/decisive.yaml --dry-run
#   accelerate launch --config_file "$(diffattn preset ddp)" -m diffattn_cli retrofit --config examples/decisive.yaml
source: Qwen/Qwen2.5-1.5B
output: decisive
variant: [split, grouped]
control: true
seeds: 3

# Each question of SQuAD 2.0 (Rajpurkar et al., 2018) comes with 16 passages, and is tested with up to 64.
data: rajpurkar/squad_v2
qa: rajpurkar/squad_v2
distractors: 15
held_out_examples: 2000
tasks: [qa, perplexity, needles]

# About 300 million tokens in each run, with all of attention free to move.
recipe: attention
lr: [3e-5, 1e-4, 3e-4]
seq_len: 4096
batch_size: 32
max_steps: 3500
