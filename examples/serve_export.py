"""Export a fine-tuned model and print the commands that serve it: python examples/serve_export.py MODEL OUT"""

import shlex
import sys

import diffattn

result = diffattn.export(sys.argv[1], sys.argv[2], to="stock")
for warning in result.warnings:
    print(f"Warning: {warning}", file=sys.stderr)

folder = str(result.output)
gguf = f"{folder}.gguf"
print(f"# A plain {result.after.family} model. With vLLM:")
print(shlex.join(["vllm", "serve", folder]))
print("# With llama.cpp, from its repository:")
print(shlex.join(["python", "convert_hf_to_gguf.py", folder, "--outtype", "q8_0", "--outfile", gguf]))
print(shlex.join(["llama-server", "-m", gguf]))
