"""Telling our own reports by their content, since only those are replaced unasked."""

import re
from pathlib import Path

from resnet_jax.storage.outputs import Recogniser, starts_with

is_page = starts_with(
    rb'<!doctype html>\n<html lang="en">\n<head>\n(<meta .*\n){3} +content="default-src \'none\'; '
    rb"script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:\">\n<title>"
)
is_comparison = starts_with(rb"# Benchmarks side by side\n\n")
is_suite_summary = starts_with(rb"(?s)# Training speed of .* with resnet-jax bench suite\.\n\Z")
is_suite_table = starts_with(rb"device,implementation,.*,effective_precision,kernels\r\n")

# The tables whose headings vary with the data, or which are checked before there is any.
_HEADINGS = (
    rb"member,.*status,best epoch,train loss,val loss(,top-1 %)?",
    rb"rank,.*val loss,.*train loss,members",
    rb"members,strategy,at once,images/s,note",
    rb"class,(label,)?images,(top-1|recall,precision,F1,AUC,AP)",
    rb"label,images,recall,precision,F1,AUC,AP",
    rb"target,MAE,RMSE,R\xc2\xb2",
    rb"true class,.+",
    rb"metric,value,95% from,to",
    rb"(file|row),(target,)?true,predicted,(probability|loss|error)",
    rb"class,taken for,images,of the class",
    rb"setting ,.+",
    rb",.+\r\nCPU,.+",
    rb"Task,Setup,File,(Rate,Unit|Unit|Kernels|Status)\b.*",
    rb"in,part,.+,difference",
    rb'(kind|part)(,"GPU [^"]+, ms")+',
    rb"precision,size,TFLOP/s,data sheet,share,spread,error",
    rb"size,seconds,TFLOP/s,data sheet,share,spread,residual",
    rb"access,GB/s,data sheet,share,spread",
    rb"process,device,TFLOP/s,GB/s,products,wrong,.+",
    rb"operation(,[0-9.]+ .?i?B)+",
    rb"choice,.*bus GB/s,fault",
)


def table_like(data: bytes = b"") -> Recogniser:
    """Of an earlier CSV in the place of `data`. CSV has no room for a maker's name."""
    own = [re.escape(data.partition(b"\r\n")[0])] if data else []
    return starts_with(b"(" + b"|".join([*own, *_HEADINGS]) + rb")\r\n")


def is_figure(path: Path) -> bool:
    """By its maker's name or, where it has none, by the size and the fonts that we draw with."""
    with path.open("rb") as file:
        data = file.read(2**26)
    marks = (
        [rb"<dc:title>resnet-jax</dc:title>"],
        [rb"/Creator \(resnet-jax\)"],
        [rb'width="468pt" height="\d+\.\d+pt"', rb"<dc:title>Matplotlib", rb"<text .*: 10\.8px"],
        [rb"/MediaBox \[ 0 0 468 \d+\.\d+ \]", rb"/Creator \(Matplotlib", rb"/CIDFontType2"],
    )
    return any(all(re.search(mark, data) for mark in each) for each in marks)
