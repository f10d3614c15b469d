"""The one way out to addresses that users choose: webhooks and input URLs."""
