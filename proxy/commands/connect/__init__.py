from proxy.commands.connect.command import connect

__all__ = ["connect"]
