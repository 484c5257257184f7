"""What charge controllers on Modbus RTU share. It offers no way to write a register."""

import logging

from pymodbus.client import ModbusSerialClient
from pymodbus.exceptions import ModbusException
from serial import Serial

from sunfed_agent.power.devices import Device
from sunfed_agent.power.devices.driver import Driver

TIMEOUT_S = 1.0

# It logs every timeout as an error. The port reports the failure, once.
logging.getLogger("pymodbus").setLevel(logging.CRITICAL)


class ModbusController(Driver):
    period_s = 10.0  # a Rover polled every 3 s has been seen to freeze
    remedy = "Check the cable and the unit number (add ,unit=N), and that the path names it: ls /dev/serial/by-id"
    baud: int
    input_registers: bool  # function 04 rather than 03

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._client = ModbusSerialClient(device.path, baudrate=self.baud, timeout=TIMEOUT_S, retries=1)
        # Opened here, because the client's own `connect` hides why a port cannot be opened.
        self._client.socket = Serial(device.path, self.baud, timeout=TIMEOUT_S, write_timeout=TIMEOUT_S, exclusive=True)

    def words(self, address: int, count: int) -> list[int]:
        """Ask for both halves of a 32-bit value at once: read apart, they can belong to different values."""
        ask = self._client.read_input_registers if self.input_registers else self._client.read_holding_registers
        try:
            reply = ask(address, count=count, device_id=self.device.unit)
        except ModbusException as error:
            raise OSError(f"no valid answer from unit {self.device.unit}") from error
        if reply.isError() or len(reply.registers) != count:
            raise OSError(f"register {address:#06x} was refused, so this may be another make of controller")
        return list(reply.registers)

    def close(self) -> None:
        self._client.close()
