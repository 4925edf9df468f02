"""TransferClassifier, the scikit-learn estimator."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skdd._config.run_spec import InputSpec, RunSpec, Samples, select_evaluation_rows
from skdd._config.settings import NESTED_PREFIXES, NotSaved, Settings, is_integer, to_normalization
from skdd._data.extraction import extract_samples
from skdd._data.labels import LabeledDataset, exclude_overlap, match_labels, read_labeled_dataset
from skdd._data.validation import load_samples, load_train_val_samples
from skdd._estimator.builder import apply_freezing, build_model, make_net
from skdd._estimator.calibration import Calibration
from skdd._estimator.evaluation import EvaluationReport, evaluate_classifier
from skdd._estimator.export import export_model
from skdd._estimator.linear_probe import LinearProbeFitter, compute_features, resolve_available_device
from skdd._estimator.single_fit import make_run_spec, train_single_run
from skdd._storage.migrations import get_saved_transform
from skdd._storage.model_file import SavedModel, read_model, write_model
from skdd._storage.provenance import TRAINING_HASHES_KEY
from skdd._storage.records import RunState
from skdd._training.devices import get_auto_precision
from skdd._training.run import Run
from skdd._training.skorch_adapter import SkorchAdapter
from skdd._training.state import capture_warm_state, get_optimizer_state
from skdd._utils.compat import copy_metadata_requests, get_params_with_opaque
from skdd._utils.io import StrPath
from skdd._utils.object_state import is_same
from skdd._utils.prefetching import prefetch_results, split_batches
from skdd._utils.progress import ProgressBar, hide_progress_bars
from skdd._utils.snapshots import pack, unpack
from skdd.analysis import interpolation_threshold
from skdd.backbones import SOURCE_MODEL_KEY, Weights, merge_adapters

#: How many image files are decoded while the network runs on the previous ones.
PREFETCH_BATCH_SIZE = 128


class TransferClassifier(ClassifierMixin, BaseEstimator):
    """A neural classifier that starts from a source's weights and freezes its first stages.

    Parameters
    ----------
    backbone : str or torch.nn.Module, default="resnet18"
        ``"resnet18"``, ``"densenet121"``, ``"vit"``, ``"mlp"``, ``"timm/NAME"``, ``"torchvision/NAME"``,
        ``"transformers/NAME"``, or a module, which is copied and never changed.
    source_weights : estimator, Weights, module, dict, path or "pretrained", default=None
        What to start from. None trains from scratch, or from a module's own weights.
    freeze_level : float, default=0
        How many leading stages are frozen. A fraction also freezes that fraction of the next stage's layers.
    epochs : int, default=100
        The total, also with `warm_start`. 0 only transfers.
    trainable : {"all", "bias", "norm"}, glob pattern or list of those, default="all"
        Which parameters train in the stages that are not frozen. The head always trains.
    trainable_fraction : float, default=None
        Only this fraction of those parameters' elements trains. It is drawn by `random_state`, and a smaller fraction's
        elements lie within a larger one's.
    lora_rank : int, default=None
        Train LoRA adapters of this rank on the linear and convolutional layers that are not frozen, in place of their
        weights. The fitted model has them merged.
    transfer_level : float, default=None
        How many leading stages are copied from the source. The others, and the head, start from random weights. None
        copies all.
    width : int, default=None
        ResNet's first channels, DenseNet's growth rate, or the dimension of the ViT or the MLP. None takes the
        source's, else 64, 12, 512 or 256.
    stages : list, default=None
        For other modules: the name, or list of names, of the submodules that start each stage. None finds them.
    lr : float, default=3e-4
        The constant learning rate.
    optimizer : {"adam", "adamw", "sgd"} or callable, default="adam"
        A callable is a torch optimizer class, or a ``functools.partial`` of one.
    weight_decay : float, default=0.0
        Passed to the optimizer.
    criterion : torch loss module or its class, default=None
        The training loss, called with logits and class indices. None is cross-entropy, which `history_` always reports.
    batch_size : int, "auto" or "paper", default="auto"
        ``"auto"`` is a power of two from 16 to 128, near a sixteenth of the samples. ``"paper"`` is twice the samples
        per class (4.5 times for 100 classes), at most 128 and a quarter of the set.
    augment : {None, "crop", "crop_flip", "photo"} or transform, default=None
        Drawn anew for each sample and epoch. ``"photo"`` is a random resized crop and a horizontal flip. A torchvision
        transform gets one channels-first image at a time, and must not normalize it.
    normalize : "auto", "data", (mean, std) or None, default="auto"
        On the 0-1 scale. ``"data"`` is the training set's. ``"auto"`` takes the source's if it carries one, else the
        training set's, and refuses bare weights for the paper's networks.
    image_shape : tuple of int, default=None
        The shape of an image in flat rows, and the size to which other images are resized.
    input_size : int, default=None
        The side in pixels at which a timm, torchvision or transformers model runs. None is its publisher's.
    resize : {"auto", "crop", "pad", "squash"}, default="auto"
        How an image of another aspect ratio is fitted to the input size. ``"auto"`` is the publisher's center crop,
        or ``"squash"`` if that discards over half of the median training image. `fit` decides it once.
    head : {"auto", "keep", "new", "probe"}, default="auto"
        ``"auto"`` transfers the output layer if the source has the same class names or, for numbered classes, if it
        predicts them. ``"keep"`` does so if its shape fits. Either way, a class gets the output that has its name.
        ``"probe"`` starts it as a logistic regression on the source's features.
    probe_C : float, default=10
        The inverse strength of that regression's penalty, for features that are scaled to a total variance of 1.
    frozen_norm : {"fixed", "adapt"}, default="fixed"
        Whether BatchNorm statistics in frozen stages stay the source's or follow the target data.
    train_norm : {"adapt", "fixed"}, default="adapt"
        The same, for the stages that train.
    class_weight : "balanced" or dict, default=None
        Each label's weight in training. ``"balanced"`` makes the classes count alike. `history_` is not weighted.
    class_margin : float, default=0
        In training, a class of n samples has to win by ``class_margin / sqrt(n)`` in its logit. That favors rare
        classes even once the training set is fitted, when weights no longer do.
    eval_every : int or "log", default=1
        Which epochs get a row in `history_`. ``"log"`` takes 40 per decade. The last is always evaluated.
    module_metrics : dict, default=None
        Functions from the module to a number, by the name of their column in `history_`. They are called at each
        evaluated epoch, without gradients, and must not change the module.
    device : str, default="auto"
        ``"cpu"``, ``"cuda"`` or ``"cuda:N"``. ``"auto"`` takes a GPU if there is one.
    precision : {"auto", "bf16", "float32"}, default="auto"
        Of the arithmetic; weights stay float32. ``"auto"`` is bf16 where the device has it, except for flat features
        and tiny networks on a CPU.
    compile : "auto" or bool, default="auto"
        Whether to use ``torch.compile``. ``"auto"`` does so for long runs on a GPU.
    cache_size : "auto" or float, default="auto"
        Megabytes for the output of frozen stages and, on a GPU, for the data. Decoded image files stay in memory up to
        the same size, or 512 for ``"auto"``, and go to a temporary file beyond it.
    callbacks : list, default=None
        skorch callbacks, or functions that return one.
    warm_start : bool, default=False
        Whether `fit` continues from the last fit.
    checkpoint : path, default=None
        A directory to which `fit` saves about once a minute, and from which the same fit resumes.
    random_state : int, RandomState or None, default=0
        The one seed: of the initial weights, batch order, augmentation and dropout.
    verbose : "auto" or bool, default="auto"
        Whether to show a progress bar. ``"auto"`` shows it after three seconds.
    **nested_params
        As in skorch: ``optimizer__momentum``, ``criterion__label_smoothing``, ``callbacks__NAME__PARAMETER`` and so on.
        `set_params` and parameter grids take them too.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted.
    class_names_ : ndarray or None
        The name of each label, if the labels came from a Dataset that names its classes.
    history_ : DataFrame
        A row per evaluated epoch: ``epoch``, ``train_loss``, ``train_error``, ``seconds`` and, with validation data,
        ``val_loss`` and ``val_error``. All are measured after the epoch, in evaluation mode, without augmentation.
    interpolation_epoch_ : int or None
        The epoch from which the training error stays within 1%.
    stages_ : DataFrame
        Each stage's parameters, and whether it was loaded and frozen.
    n_trainable_params_ : int
        The parameters that were trained.
    normalize_ : (mean, std) or None
        The normalization in use.
    calibration_ : Calibration or None
        The ``temperature`` and ``biases`` that are applied to the logits. :class:`TransferClassifierCV` sets it, `save`
        and `export` keep it, and any further training resets it to None.
    weights_ : Weights
        An immutable snapshot, to use as `source_weights` in a parameter grid.
    net_ : skorch.NeuralNetClassifier
        The net that callbacks see.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> digits = load_digits()
    >>> X, y = digits.images / 16, digits.target
    >>> source = TransferClassifier("resnet18", width=4, epochs=3).fit(X[y < 5], y[y < 5])
    >>> target = TransferClassifier("resnet18", source, freeze_level=3, epochs=3).fit(X[y >= 5], y[y >= 5])
    >>> target.stages_["frozen"].tolist()
    [True, True, True, False, False, False]
    """

    def __init__(
        self,
        backbone: str | torch.nn.Module = "resnet18",
        source_weights: Any = None,
        freeze_level: float = 0,
        epochs: int = 100,
        *,
        trainable: str | Sequence[str] = "all",
        trainable_fraction: float | None = None,
        lora_rank: int | None = None,
        transfer_level: float | None = None,
        width: int | None = None,
        stages: Sequence[str | Sequence[str]] | None = None,
        lr: float = 3e-4,
        optimizer: str | Callable[..., torch.optim.Optimizer] = "adam",
        weight_decay: float = 0.0,
        criterion: torch.nn.Module | type[torch.nn.Module] | None = None,
        batch_size: int | str = "auto",
        augment: str | Callable[[torch.Tensor], torch.Tensor] | None = None,
        normalize: str | tuple[Any, Any] | None = "auto",
        image_shape: tuple[int, ...] | None = None,
        input_size: int | None = None,
        resize: str = "auto",
        head: str = "auto",
        probe_C: float = 10.0,
        frozen_norm: str = "fixed",
        train_norm: str = "adapt",
        class_weight: str | Mapping[Any, float] | None = None,
        class_margin: float = 0.0,
        eval_every: int | str = 1,
        module_metrics: Mapping[str, Callable[[torch.nn.Module], Any]] | None = None,
        device: str = "auto",
        precision: str = "auto",
        compile: bool | str = "auto",
        cache_size: float | str = "auto",
        callbacks: Sequence[Any] | None = None,
        warm_start: bool = False,
        checkpoint: StrPath | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
        **nested_params: Any,
    ) -> None:
        self.backbone = backbone
        self.source_weights = source_weights
        self.freeze_level = freeze_level
        self.epochs = epochs
        self.trainable = trainable
        self.trainable_fraction = trainable_fraction
        self.lora_rank = lora_rank
        self.transfer_level = transfer_level
        self.width = width
        self.stages = stages
        self.lr = lr
        self.optimizer = optimizer
        self.weight_decay = weight_decay
        self.criterion = criterion
        self.batch_size = batch_size
        self.augment = augment
        self.normalize = normalize
        self.image_shape = image_shape
        self.input_size = input_size
        self.resize = resize
        self.head = head
        self.probe_C = probe_C
        self.frozen_norm = frozen_norm
        self.train_norm = train_norm
        self.class_weight = class_weight
        self.class_margin = class_margin
        self.eval_every = eval_every
        self.module_metrics = module_metrics
        self.device = device
        self.precision = precision
        self.compile = compile
        self.cache_size = cache_size
        self.callbacks = callbacks
        self.warm_start = warm_start
        self.checkpoint = checkpoint
        self.random_state = random_state
        self.verbose = verbose
        for name in (name for name in nested_params if not name.startswith(NESTED_PREFIXES)):
            raise TypeError(f"{type(self).__name__}.__init__() got an unexpected keyword argument {name!r}")
        self.__dict__.update(nested_params)

    # scikit-learn's tools read every name in the signature as a parameter, which `nested_params` is not.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        list(inspect.signature(__init__).parameters.values())[:-1]
    )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, including the ``optimizer__*``, ``criterion__*`` and ``callbacks__*`` that are set."""
        if deep and hasattr(self.augment, "get_params"):
            return get_params_with_opaque(self, "augment")
        return super().get_params(deep) | _select_nested_params(vars(self))

    def set_params(self, **params: Any) -> Self:
        """Set parameters, including ``optimizer__*``, ``criterion__*`` and ``callbacks__*``."""
        nested_params = _select_nested_params(params)
        super().set_params(**{name: value for name, value in params.items() if name not in nested_params})
        self.__dict__.update(nested_params)
        return self

    def fit(self, X: Any, y: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Train on all of `X`. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array, tensor, DataFrame, Dataset, or iterable of images or paths
            Images, channels first or last, of 8, 12 or 16 bits or on the 0-1 scale; or flat rows.
        y : array-like
            Labels, or the name of their column in `X`. None takes them from a Dataset.
        X_val, y_val : like X and y, default=None
            Scored in `history_`, and never trained on.
        """
        is_warm = self.__sklearn_is_fitted__() and self.warm_start
        return self._fit_data(read_labeled_dataset(X, y, X_val, y_val), self.get_params(deep=False), is_warm)

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Train for `epochs` further epochs, with the weights, optimizer state and callbacks of the last fit.

        Parameters
        ----------
        X, y, X_val, y_val
            As in `fit`. The pixel range and the normalization stay those of the first call.
        classes : array-like, default=None
            All labels that will ever occur. It is needed only in the first call, and only if its `y` lacks some.
        """
        params, is_warm = self.get_params(deep=False), self.__sklearn_is_fitted__()
        if is_warm and is_integer(self.epochs):
            params |= {"epochs": len(self._warm_state.history) + self.epochs, "normalize": "auto"}
        classes = self.classes_ if is_warm and classes is None else classes
        return self._fit_data(read_labeled_dataset(X, y, X_val, y_val, classes=classes), params, is_warm)

    def _fit_data(self, data: LabeledDataset, params: dict[str, Any], is_warm: bool) -> Self:
        """Train with `params`. A warm fit continues from the fitted weights and state."""
        if is_warm:
            params = params | {"source_weights": self.weights_, "head": "keep", "transfer_level": None}
            self._check_same_task(data)
        settings = Settings.from_params(params, self._fitted_settings.published_model if is_warm else None)
        samples: Samples | None = load_train_val_samples(
            data.X, data.X_val, settings, self._inputs if is_warm else None
        )
        if data.X_val is not None:
            unique = exclude_overlap(data, samples)
            data, samples = unique.data, unique.samples
        spec = LinearProbeFitter().attach_probe(make_run_spec(settings, data, samples))
        if not is_warm:
            return self._fit_run(spec, params, data, None)
        loaded = self.stages_["loaded"]
        self._fit_run(spec, params, data, self._get_warm_state(spec)).stages_["loaded"] = loaded
        return self

    def _check_same_task(self, data: LabeledDataset) -> None:
        """Raise ValueError unless `data` has the class names and the columns of the last fit."""
        names, fitted_names = data.class_names, self.class_names_
        if names is not None and fitted_names is not None and list(names) != list(fitted_names):
            raise ValueError(f"warm_start needs the classes of the last fit, {fitted_names}; got {names}.")
        if _is_table(data.X):
            validate_data(self, data.X, reset=False, skip_check_array=True)

    def _fit_run(self, spec: RunSpec, params: dict[str, Any], data: LabeledDataset, state: RunState | None) -> Self:
        """Train the run `spec` of these `params`, from `state` if there is one, and set the fitted attributes."""
        columns = get_feature_attributes(data.X, spec.samples.inputs)
        # A sweep sets `_run_params` for its refit.
        spec = replace(spec, run_params=getattr(self, "_run_params", spec.run_params))
        return self._adopt_run(train_single_run(spec, params, state), data, columns)

    def _adopt_run(self, run: Run, data: LabeledDataset, columns: dict[str, Any]) -> Self:
        """Set the fitted attributes from a closed `run`. `columns` is the result of `get_feature_attributes`."""
        spec = run.spec
        # Class weights must not tie a pickle to a GPU.
        run.net.criterion_.cpu()
        stages, optimizer_state = run.network.summarize_stages(), get_optimizer_state(run.net)
        warm_state = capture_warm_state(run)
        # A warm start continues the adapters, from the weights and the optimizer state that merging removes.
        adapter_state = {name: optimizer_state[name] for name in optimizer_state.keys() & run.network.adapter_names}
        adapter_state = unpack(*pack(adapter_state))
        warm_state = replace(warm_state, weights=merge_adapters(run.net.module_), optimizer_state=adapter_state)
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(columns)
        history = select_evaluation_rows(run.get_history(), spec.settings.eval_every, run.epoch)
        self._set_fitted(run.net, spec.settings, spec.classes, data.class_names, spec.samples.inputs, history, stages)
        self._warm_state = warm_state
        return self

    def _set_fitted(
        self,
        net: SkorchAdapter,
        settings: Settings,
        classes: np.ndarray,
        names: np.ndarray | None,
        inputs: InputSpec,
        history: pd.DataFrame,
        stages: pd.DataFrame,
    ) -> None:
        self.net_, self.classes_, self.history_, self.stages_, self._inputs = net, classes, history, stages, inputs
        self.class_names_: np.ndarray | None = names
        self.calibration_: Calibration | None = None
        self.normalize_ = net.preprocessing.normalize
        self.n_trainable_params_ = int(stages["n_trainable"].sum())
        source_metadata = settings.source_weights.about if settings.source_weights else {}
        self.weights_ = Weights(
            net.module_.state_dict(),
            classes=classes.tolist(),
            normalize=self.normalize_,
            shape=net.preprocessing.shape,
            pixels=inputs.pixels,
            **({} if names is None else {"class_names": names.tolist()}),
            # A later transfer needs the configuration of the original checkpoint, and the images trained on so far.
            **{key: value for key, value in source_metadata.items() if key in (SOURCE_MODEL_KEY, TRAINING_HASHES_KEY)},
        )
        threshold = interpolation_threshold(history["epoch"], history["train_error"]).value if len(history) else None
        self.interpolation_epoch_ = None if threshold is None else int(threshold)
        # `predict` and `save` use these, so that a later `set_params` does not affect them.
        self._fitted_settings = replace(settings, source_weights=None)
        self._fitted_params = self.get_params(deep=False)

    def _get_warm_state(self, spec: RunSpec) -> RunState:
        """The part of the last fit's state that is still valid for the run `spec`."""
        if spec.classes.tolist() != self.classes_.tolist() or spec.samples.inputs.shape != self._inputs.shape:
            raise ValueError(
                "warm_start needs the classes and the input shape of the last fit. For a new task, pass this estimator "
                "as another one's source_weights."
            )
        state, current, previous = self._warm_state, spec.settings, self._fitted_settings
        if current.epochs < len(state.history):
            raise ValueError(
                f"epochs={current.epochs} is less than the {len(state.history)} epochs already trained. With "
                f"warm_start=True, epochs is the total, and must be >= {len(state.history)}."
            )

        def has_changed(*names: str) -> bool:
            return not all(is_same(getattr(current, name), getattr(previous, name)) for name in names)

        has_new_optimizer = has_changed("optimizer", "optimizer_params")
        callback_params = (_select_nested_params(params, "callbacks__") for params in (vars(self), self._fitted_params))
        if has_new_optimizer or has_changed("lr", "weight_decay") or not is_same(*callback_params):
            state = replace(state, param_groups=[], objects={})
        # Class weights follow this fit's labels.
        has_class_weights = any(each.class_weight is not None or each.class_margin for each in (current, previous))
        if has_class_weights or has_changed("criterion", "criterion_params"):
            state = replace(state, objects={name: tree for name, tree in state.objects.items() if name != "criterion"})
        if has_changed("freeze_level", "trainable", "lora_rank"):
            state = replace(state, requires_grad_overrides={})
        optimizer_state = {} if has_new_optimizer else get_optimizer_state(self.net_) | state.optimizer_state
        if has_changed("freeze_level", "trainable", "lora_rank"):
            # Training continues from the merged weights, with new adapters.
            optimizer_state = {name: entries for name, entries in optimizer_state.items() if name not in state.weights}
            state = replace(state, weights={})
        return replace(state, optimizer_state=optimizer_state)

    @property
    def module_(self) -> torch.nn.Module:
        """The trained network: a plain torch module that takes normalized, channels-first input."""
        return self.net_.module_

    def _load_samples(self, X: Any, reduces_scale: bool = False) -> np.ndarray:
        """Convert `X` to an array in the same way as the training samples."""
        check_is_fitted(self)
        X = extract_samples(X).X
        if hasattr(self, "n_features_in_") and _is_table(X):
            validate_data(self, X, reset=False, skip_check_array=True)
        transform = self.net_.preprocessing.resize_transform
        return load_samples(X, self._fitted_settings, self._inputs, transform, reduces_scale=reduces_scale)[0]

    def _compute_logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X, load_batch = extract_samples(X).X, partial(self._load_samples, reduces_scale=True)
        are_paths = isinstance(X, list) and all(isinstance(sample, str | os.PathLike) for sample in X)
        # The range of deeper pixels is inferred from all images together.
        if not (are_paths and len(X) > PREFETCH_BATCH_SIZE and self._inputs.is_8_bit):
            return self._apply_network(load_batch(X))
        logits = []
        with (
            ProgressBar(len(X), self.verbose, "predict", "image") as bar,
            hide_progress_bars(),
            prefetch_results(load_batch, split_batches(X, PREFETCH_BATCH_SIZE), 1, 1) as batches,
        ):
            for samples in batches:
                logits.append(self._apply_network(samples))
                bar.update(len(samples))
        return np.concatenate(logits)

    def _apply_network(self, samples: np.ndarray) -> np.ndarray:
        """The calibrated logits for a result of `_load_samples`."""
        self.net_.move_to(resolve_available_device(self.device))
        logits = self.net_.compute_logits(samples).astype(np.float64)
        return logits if self.calibration_ is None else self.calibration_.apply(logits)

    def features(self, X: Any, level: int | None = None) -> np.ndarray:
        """The output of the first `level` stages, as float32 with samples first. None gives the head's input."""
        X, device = self._load_samples(X), resolve_available_device(self.device)
        settings = replace(self._fitted_settings.remove_masks(), source_weights=self.weights_, transfer_level=None)
        network, _ = build_model(settings, self._inputs, len(self.classes_), keep_head=True)
        bf16 = (get_auto_precision(device) if settings.precision == "auto" else settings.precision) == "bf16"
        return compute_features(network, self.net_.preprocessing, X, level, device, bf16, self.verbose)

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, a column per class; for two classes, their difference, positive for ``classes_[1]``."""
        return to_decision_values(self._compute_logits(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities, a column per class."""
        return softmax(self._compute_logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """The most likely label of each sample."""
        best = self._compute_logits(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy. With ``y=None``, the labels come from a Dataset, and are matched by name if it has names."""
        return super().score(*self._extract_labeled_samples(X, y), sample_weight)

    def evaluate(self, X: Any, y: Any = None) -> EvaluationReport:
        """Report scores with intervals, each class's results and the calibration. `X` and `y` are as in `score`."""
        return evaluate_classifier(self, X, y)

    def _extract_labeled_samples(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        """The samples, and their labels as values of `classes_`."""
        check_is_fitted(self)
        data = extract_samples(X, y)
        return data.X, match_labels(data, self.classes_, self.class_names_)

    def save(self, path: StrPath) -> None:
        """Write the model to one safetensors file, which `load` opens and which serves as `source_weights`."""
        check_is_fitted(self)
        columns = getattr(self, "feature_names_in_", None), getattr(self, "n_features_in_", None)
        fitted = self.classes_, self._inputs, self.history_, self.stages_
        backbone = self.net_.preprocessing.resize_transform, self._fitted_settings.published_model
        calibration = (self.calibration_.temperature, self.calibration_.biases) if self.calibration_ else None
        saved = SavedModel(self.weights_, self._fitted_params, *fitted, *columns, *backbone, calibration)
        write_model(Path(path).expanduser(), saved)

    def export(self, path: StrPath) -> None:
        """Write an ``.onnx`` file or a ``.pt2`` program, which runs without skdd and holds the preprocessing.

        It takes a batch of channels-last images of any size, and gives the float32 probabilities. The images are uint8,
        unless the training values need uint16 or float32. The labels are stored as JSON under ``classes``.
        """
        check_is_fitted(self)
        names = (self.classes_ if self.class_names_ is None else self.class_names_).tolist()
        preprocessing = self.net_.preprocessing
        export_model(Path(path).expanduser(), self.module_, preprocessing, self._inputs, names, self.calibration_)

    @classmethod
    def load(cls, path: StrPath, *, backbone: torch.nn.Module | None = None) -> Self:
        """Open a saved model. A file holds no code, so one made from your own module needs that `backbone` again."""
        self, saved, settings = cls._read_file(path, backbone)
        return self._restore_network(saved, settings)

    @classmethod
    def _read_file(cls, path: StrPath, backbone: torch.nn.Module | None = None) -> tuple[Self, SavedModel, Settings]:
        """Return the unfitted estimator of a saved model, the file's content, and the settings for its network."""
        saved = read_model(Path(path).expanduser())
        nested_params = _select_nested_params(saved.params)
        self = cls(**{name: value for name, value in saved.params.items() if name not in nested_params})
        if backbone is not None:
            self.backbone = backbone
        if isinstance(missing := self.backbone, NotSaved):
            raise ValueError(f"{path} was made from {missing.description}. Pass one: load(path, backbone=module).")
        params = {name: value for name, value in self.get_params(deep=False).items() if not isinstance(value, NotSaved)}
        # These are left out of `params`, because they may refer to an object that the file does not hold.
        self.__dict__.update(nested_params)
        params |= {"source_weights": saved.weights, "random_state": 0, "freeze_level": 0, "transfer_level": None}
        return self, saved, Settings.from_params(params, saved.published_model)

    def _restore_network(self, saved: SavedModel, settings: Settings) -> Self:
        """Build the network of a saved model, and set the fitted attributes."""
        network, preprocessing = build_model(settings.remove_masks(), saved.inputs, len(saved.classes), keep_head=True)
        # The backbone may have had more levels when the model was saved.
        settings = replace(settings, freeze_level=min(float(self.freeze_level), network.top_level))
        apply_freezing(network, settings.remove_masks())
        normalize = saved.weights.about["normalize"]
        resize_transform = get_saved_transform(saved, preprocessing.resize_transform)
        preprocessing = replace(
            preprocessing, normalize=normalize and to_normalization(normalize), resize_transform=resize_transform
        )
        net = make_net(settings, network, preprocessing, len(saved.classes), torch.device("cpu"))
        names = saved.weights.about.get("class_names")
        self._set_fitted(
            net, settings, saved.classes, names and np.array(names), saved.inputs, saved.history, saved.stages
        )
        self.calibration_ = saved.calibration and Calibration(*saved.calibration)
        if saved.n_features is not None:
            self.n_features_in_ = saved.n_features
        if saved.feature_names is not None:
            self.feature_names_in_ = saved.feature_names
        rows_by_epoch = {row["epoch"]: row for row in saved.history.to_dict("records")}
        rows = [
            rows_by_epoch.get(epoch, {"epoch": epoch}) | {"batches": []}
            for epoch in range(1, max(rows_by_epoch, default=0) + 1)
        ]
        self._warm_state = RunState(rows)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "net_")

    def __sklearn_clone__(self) -> Self:
        """Clones share the backbone and the source, which are never changed. A fitted source becomes its `weights_`."""
        source = getattr(self.source_weights, "weights_", self.source_weights)
        shared = {"backbone": self.backbone, "source_weights": source}
        try:
            params = copy.deepcopy(
                {name: value for name, value in self.get_params(deep=False).items() if name not in shared}
            )
        except TypeError as error:
            raise TypeError(
                f"A callback cannot be copied ({error}). Pass a function that makes it, such as "
                "callbacks=[lambda: TensorBoard(SummaryWriter())]."
            ) from error
        # A subclass's constructor may not take nested parameters.
        nested_params = _select_nested_params(params)
        clone = type(self)(**{name: params[name] for name in params if name not in nested_params}, **shared)
        clone.__dict__.update(nested_params)
        copy_metadata_requests(self, clone)
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def to_decision_values(logits: np.ndarray) -> np.ndarray:
    """Logits in the form of scikit-learn's `decision_function`."""
    return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits


def _select_nested_params(params: Mapping[str, Any], prefix: str | tuple[str, ...] = NESTED_PREFIXES) -> dict[str, Any]:
    return {name: params[name] for name in sorted(params) if name.startswith(prefix)}


def _is_table(X: Any) -> bool:
    """Whether extracted samples are rows of features. A table's column of paths has become a list by then."""
    return len(getattr(X, "shape", ())) == 2


def get_feature_attributes(X: Any, inputs: InputSpec) -> dict[str, Any]:
    """`n_features_in_` and `feature_names_in_`, computed on a proxy so that a failed fit sets neither."""
    if not _is_table(X):
        return {"n_features_in_": inputs.shape[0]} if len(inputs.shape) == 1 else {}
    proxy = BaseEstimator()
    validate_data(proxy, X, skip_check_array=True)
    return dict(vars(proxy))
