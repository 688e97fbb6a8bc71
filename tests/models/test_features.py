import jax
import numpy as np

from resnet_jax.models.features import features


def test_a_resnets_embedding_is_the_mean_of_its_map_and_a_shift_gives_the_gradient(narrow):
    images = np.random.default_rng(0).standard_normal((2, 64, 40, 3), np.float32)
    model, head = narrow.model(), narrow.variables["params"]["head"]

    def first_logit(shift):
        found = features(model, narrow.variables, images, shift)
        return found.logits[:, 0].sum(), found

    with jax.default_matmul_precision("highest"):
        slope, found = jax.jit(jax.grad(first_logit, has_aux=True))(np.zeros((2, 2, 2, 32), "f"))
    np.testing.assert_allclose(found.embedding, np.mean(found.map, (1, 2)), atol=1e-5)
    logits = np.asarray(found.embedding) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(found.logits, logits, atol=1e-5)
    np.testing.assert_allclose(slope, np.broadcast_to(head["kernel"][:, 0] / 4, slope.shape))
