"""Any inductive method, as a classifier to deploy. Only `estimator` imports scikit-learn."""
