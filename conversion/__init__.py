"""From TensorFlow bundles and old pickles to a Hugging Face folder, without TensorFlow and without running a pickle."""
