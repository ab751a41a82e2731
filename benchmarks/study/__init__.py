"""Does a retrofit beat plain fine-tuning on questions among distractors? See docs/findings.md."""
