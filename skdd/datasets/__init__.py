"""The paper's image sets, synthetic digits, directories of photos, label files, stratified subsets and label noise."""

from skdd.datasets._image_index import find_images as find_images
from skdd.datasets._image_index import folder_splits as folder_splits
from skdd.datasets._image_index import list_image_folder, load_image_folder
from skdd.datasets._image_index import list_image_splits as list_image_splits
from skdd.datasets._images import ImageBatch as ImageBatch
from skdd.datasets._images import MixedSizesError as MixedSizesError
from skdd.datasets._images import decode_images as decode_images
from skdd.datasets._images import read_image as read_image
from skdd.datasets._images import resize_and_crop as resize_and_crop
from skdd.datasets._label_table import MissingColumnError as MissingColumnError
from skdd.datasets._label_table import read_image_csv
from skdd.datasets._labels import add_label_noise, stratified_subset
from skdd.datasets._labels import flip_labels_in_order as flip_labels_in_order
from skdd.datasets._public import TASKS, Task, load_cifar10, load_cifar100, load_food101, load_task, load_tiny_imagenet
from skdd.datasets._synthetic import make_digits

__all__ = [
    "TASKS",
    "Task",
    "add_label_noise",
    "list_image_folder",
    "load_cifar10",
    "load_cifar100",
    "load_food101",
    "load_image_folder",
    "load_task",
    "load_tiny_imagenet",
    "make_digits",
    "read_image_csv",
    "stratified_subset",
]
