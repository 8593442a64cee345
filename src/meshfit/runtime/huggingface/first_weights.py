"""Gives a rank the weights that no checkpoint holds: the frozen ones, and those of step 0."""

import functools

from meshfit.runtime.huggingface.weights import initialise_weights, load_weights
from meshfit.runtime.models.rank_model import RankModel
from meshfit.runtime.models.unit_model import read_config
from meshfit.runtime.run import Run
from meshfit.runtime.states.store import StateStore


def load_frozen_weights(run: Run, model: RankModel, store: StateStore) -> None:
    if frozen := [state for state in store.states if not state.saved]:
        load_weights(store, model.whole.config.model_type, run.inputs.weights, frozen)


def load_first_weights(run: Run, model: RankModel, store: StateStore) -> None:
    seed = run.request.recipe.seed
    if adapters := model.adapters:
        for state in store.trained:
            state.load(functools.partial(adapters.first_values, seed), store.memory)
        store.master_changed()
    elif run.inputs.weights:
        load_weights(store, model.whole.config.model_type, run.inputs.weights)
    else:
        initialise_weights(store, read_config(run.inputs.config), seed)
