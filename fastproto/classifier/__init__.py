"""A prototype classifier to deploy. Only `estimator` imports scikit-learn."""
