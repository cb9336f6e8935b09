"""One module for each tool that writes quantized checkpoints.

Each function takes a model and a folder, writes the checkpoint, and returns what the tool itself
reads back from it: each quantized layer's weight in float32, by the layer's name. A tool takes
seconds to import, so `harness.dialects` imports a module only when it is first needed.
"""
