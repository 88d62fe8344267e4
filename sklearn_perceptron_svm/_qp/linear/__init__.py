"""Methods for the linear kernel, K = XXᵀ, that work with the rows of X and the weight vector w = Xᵀβ instead of K."""
