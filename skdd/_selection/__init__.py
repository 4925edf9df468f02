"""TransferClassifierCV: model selection of the freeze level, training parameters and epochs, built on the sweep."""
