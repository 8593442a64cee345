"""Plain transformers in one process, a row at a time, with eager attention."""

import torch
import transformers


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    ).eval()


def freeze_layers(model, count):
    """Freezes the embeddings, with any head that is tied to them, and the first layers."""
    body = model.base_model
    layers = body.h if hasattr(body, "h") else body.layers
    embeddings = (each for each in body.children() if isinstance(each, torch.nn.Embedding))
    for module in (*embeddings, *layers[:count]):
        module.requires_grad_(False)
    return model


def mean_loss(model, rows):
    """The mean over all the rows' labelled tokens."""
    total, labelled = 0.0, 0
    for row in rows:
        targets = torch.tensor(row.get("labels", row["input_ids"]))[1:]
        logits = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        labelled += int((targets != -100).sum())
    return total / max(labelled, 1)


def balancing_loss(model, rows):
    """transformers' own, with all the rows in one padded batch."""
    longest = max(len(row["input_ids"]) for row in rows)
    ids = torch.tensor([(row["input_ids"] + [0] * longest)[:longest] for row in rows])
    mask = torch.arange(longest) < torch.tensor([len(row["input_ids"]) for row in rows])[:, None]
    return model(ids, mask.long(), output_router_logits=True, use_cache=False).aux_loss


def gradients(folder, rows, aux_loss=0.0):
    model = load(folder)
    loss = mean_loss(model, rows)
    (loss + aux_loss * balancing_loss(model, rows) if aux_loss else loss).backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def decayed_names(model, decay_all=False):
    """The parameters that transformers' Trainer decays."""
    if decay_all:
        return {name for name, _ in model.named_parameters()}
    return set(transformers.Trainer.get_decay_parameter_names(None, model))


def train(
    folder,
    batches,
    lr,
    lr_schedule="constant",
    warmup_steps=0,
    weight_decay=0.0,
    clip=1.0,
    decay_all=False,
):
    """The trained model, and each step's loss and gradient norm. `folder` may be a model."""
    model = folder if isinstance(folder, torch.nn.Module) else load(folder)
    decayed = decayed_names(model, decay_all) if weight_decay else ()
    groups = [
        {"params": [parameter], "weight_decay": weight_decay * (name in decayed)}
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), eps=1e-8)
    name = "constant_with_warmup" if lr_schedule == "constant" else lr_schedule
    scheduler = transformers.get_scheduler(name, optimizer, warmup_steps, len(batches))
    history = []
    for rows in batches:
        loss = mean_loss(model, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        history.append((loss.item(), norm.item()))
    return model, history


def round_to_nf4(model):
    """torchao's own round trip, of each matrix that has adapters."""
    import peft
    from torchao.quantization import to_nf4

    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            weight = getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                block = torch.tensor(matrix.numel()).gcd(torch.tensor(64)).item()
                scales = torch.tensor(matrix.numel() // block).gcd(torch.tensor(256)).item()
                matrix.copy_(to_nf4(matrix, block, scales).get_original_weight())
