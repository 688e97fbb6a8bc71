"""ResNet-50 on ImageNet-1k in 40 epochs of smaller images, after FFCV's recipe.

    resnet-jax train --config imagenet_fast --data /path/to/imagenet

It trains at 160 px and, for the last quarter, at 192, and validates at 256. FFCV publishes 77.2%
top-1 with blur pooling and test-time flips, which this does without, so expect somewhat less. Its
accuracy is unverified: this file has run only on a mock tree.

On one H200 the step does a measured 16,326 images/s at 192 px, without the CUDA C kernels, so the
loader should set the pace. Its measured 12,644 images/s, from a packed set on 16 cores at 224 px,
imply 70 minutes.

These flags try `tiny_fast`'s Muon here, with a lower rate and less decay for the longer run. They
too are unverified on ImageNet:

    --set optimizer.name=muon --set optimizer.lr=0.002 --set optimizer.lr_batch_size=0
    --set optimizer.momentum=0.85 --set optimizer.weight_decay=0.1
"""

from resnet_jax.config import Config, DataConfig, ModelConfig, OptimizerConfig, ResizingConfig


def get_config() -> Config:
    return Config(
        batch_size=512,
        epochs=40,
        precision="bf16",
        label_smoothing=0.1,
        model=ModelConfig(name="resnet50"),
        data=DataConfig(image_size=192, val_image_size=256, crop="resized", flip=True),
        resizing=ResizingConfig(start=160, until=0.75),
        optimizer=OptimizerConfig(
            name="sgd", lr=1.7, lr_batch_size=4096, weight_decay=1e-4, warmup_epochs=2
        ),
    )
