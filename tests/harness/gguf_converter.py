"""Runs llama.cpp's converter for each line of arguments. It imports torch only once."""

import json
import logging
import os
import sys
import traceback

import conversion
import convert_hf_to_gguf


def convert(arguments, is_tiny):
    if is_tiny:  # The converter knows only published tokenizers.
        for model in conversion.ModelBase._model_classes[conversion.ModelType.TEXT].values():
            for each in [model, *(one for one in vars(model).values() if isinstance(one, type))]:
                if not hasattr(each, "Ministral3Model"):
                    each.set_vocab = conversion.TextModel._set_vocab_gpt2
        conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    logging.disable(logging.WARNING)
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()


conversion.load_all_models()
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
for line in sys.stdin:
    if os.fork() == 0:
        try:
            convert(*json.loads(line))
            print(json.dumps(None), file=answers)
        except BaseException:
            print(json.dumps(traceback.format_exc()), file=answers)
        os._exit(0)
    if status := os.wait()[1]:
        print(json.dumps(f"the converter died with {status}"), file=answers)
