"""amp inside other people's training loops. Import the module of your framework by name."""
