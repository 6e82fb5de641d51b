"""FedEDAuth: one counterfeit-IC detector, trained by labs that share no photos."""
