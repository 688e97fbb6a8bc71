"""What a file is: by its ending where we know that, and otherwise by its first bytes."""

import contextlib
import warnings

from PIL import Image

from input_pipeline.decode import FORMATS, unread_format

IMAGE, OTHER = "image", "other"
"""Any other type is the name of an image format that we do not read."""

# HEIC cannot be decoded, but an error is better than a photo that goes missing.
IMAGE_ENDINGS = (
    *(".jpeg", ".jpg", ".png", ".jpe", ".jfif", ".avif", ".heic", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
# Raw photos and slides are TIFFs inside, and would pass for their own thumbnails.
_ENDINGS = {
    "DICOM": "dcm dicom ima",
    "NIfTI": "nii nii.gz",
    "MetaImage or NRRD": "mha mhd nrrd",
    "camera raw": "arw cr2 cr3 dng nef orf pef raf rw2",
    "microscope": "czi lif lsm mrxs nd2 ndpi scn svs",
    "HEIF": "",  # by its content alone, since phones save JPEGs under its endings too
    "FITS": "fits",
    "OpenEXR": "exr",
    "JPEG XL": "jxl",
    "NumPy": "npy npz",
    OTHER: "7z array_record avi bz2 cls csv db doc docx gz h5 htm html ini ipynb json jsonl log m "
    "mat md mov mp4 parquet pdf pkl pt pth py rar safetensors sh tar tgz toml tsv txt xls xlsx "
    "xml xz yaml yml zip",
}
CONVERT = "Save them as PNG or TIFF."
UNREAD_FORMATS = tuple(kind for kind in _ENDINGS if kind != OTHER)
_TYPES = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}


def type_by_ending(name: str) -> str | None:
    name = name.lower()
    if name.endswith(IMAGE_ENDINGS):
        return IMAGE
    endings = name.split(".")[1:]
    return _TYPES.get(".".join(endings[-2:])) or _TYPES.get("".join(endings[-1:]))


def type_by_content(path: str) -> str:
    with contextlib.suppress(Exception), open(path, "rb") as file:  # Pillow raises what it meets
        if name := unread_format(file.read(512)):
            return name
        with contextlib.suppress(Image.DecompressionBombError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            Image.open(file, formats=FORMATS)
        return IMAGE
    return OTHER
