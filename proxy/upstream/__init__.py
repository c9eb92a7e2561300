"""The side that faces servers: their health, their keys, and the driver that carries out what the engine decides."""
