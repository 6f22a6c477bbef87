"""Checkpoints with modified weights."""


def save_altered_model(source, output_directory, modify_weights):
    """Load the checkpoint at source, apply modify_weights(model) in place, save it and return the path as a str."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(source)
    with torch.no_grad():
        modify_weights(model)
    model.save_pretrained(output_directory)
    return str(output_directory)
