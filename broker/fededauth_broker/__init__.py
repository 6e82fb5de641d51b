"""MQTT: the paho adapter, requests and transfers over it, and brokers to spawn."""
