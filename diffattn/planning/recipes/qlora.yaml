# As lora, over weights held in 4 bits. Needs bitsandbytes.
trains: lora
load_in_4bit: true
