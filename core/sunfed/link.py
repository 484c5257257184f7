"""The MQTT link. It keeps no state on the broker: clean sessions, nothing retained, no wills."""

import ipaddress
import logging
import ssl
from collections.abc import Callable
from typing import Annotated, Any

import paho.mqtt.client as mqtt
from pydantic import Field, TypeAdapter, ValidationError, model_validator

from sunfed.errors import InputError
from sunfed.messages import COORDINATOR
from sunfed.records import Name, Record
from sunfed.settings import Location

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 60


class TlsSettings(Record):
    ca_file: Location
    cert_file: Location
    key_file: Location


class BrokerSettings(Record):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 1883
    fleet: Name = "fleet"
    tls: TlsSettings | None = None

    @model_validator(mode="after")
    def _private(self) -> "BrokerSettings":
        if self.tls is None and not _is_loopback(self.host):
            raise ValueError(
                f"broker.host = {self.host!r} is not loopback, and updates must not cross a network in the clear. "
                "Add [broker.tls] with ca_file, cert_file and key_file, or use 127.0.0.1"
            )
        return self


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _tls_context(tls: TlsSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError as error:
        files = f"{tls.ca_file}, {tls.cert_file} and {tls.key_file}"
        raise InputError(f"broker.tls: {error}. Check that {files} are readable PEM files.") from error
    return context


class Link:
    """One end's connection. Both callbacks run on the network thread, so they should only queue work."""

    def __init__(
        self, broker: BrokerSettings, name: str, deliver: Callable[[str, bytes], None], ready: Callable[[], None]
    ) -> None:
        self._broker, self._name, self._deliver = broker, name, deliver
        self._names = TypeAdapter(Name)
        self._complained = False
        client = self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id=f"{broker.fleet}/{name}")
        # Otherwise an exception ends the network thread while the client still reports a connection.
        client.suppress_exceptions = True
        client.enable_logger(logger.getChild("paho"))
        client.reconnect_delay_set(1, 120)
        if broker.tls:
            client.tls_set_context(_tls_context(broker.tls))
        client.on_connect = self._on_connect
        client.on_connect_fail = lambda *_: self._complain("it cannot be reached, or a certificate was refused")
        client.on_subscribe = lambda *_: ready()
        client.on_message = self._on_message

    def start(self) -> None:
        self._client.connect_async(self._broker.host, self._broker.port, KEEP_ALIVE_S)
        self._client.loop_start()

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def send(self, peer: str, payload: bytes) -> None:
        # QoS 0: the protocol repeats what matters, and paho would pile up QoS 1 messages for as long as a link is down.
        way, node = ("down", peer) if self._name == COORDINATOR else ("up", self._name)
        self._client.publish(self._topic(way, node), payload)

    def _topic(self, way: str, node: str) -> str:
        return f"sunfed/{self._broker.fleet}/{way}/{node}"

    def _on_connect(self, client: mqtt.Client, _data: Any, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure:
            self._complain(f"it answered {reason}")
            return
        self._complained = False
        logger.info("Connected to the broker at %s:%d", self._broker.host, self._broker.port)
        client.subscribe(self._topic("up", "+") if self._name == COORDINATOR else self._topic("down", self._name))

    def _complain(self, cause: str) -> None:
        if not self._complained:
            logger.warning("Waiting for the broker at %s:%d: %s", self._broker.host, self._broker.port, cause)
        self._complained = True

    def _on_message(self, _client: mqtt.Client, _data: Any, message: mqtt.MQTTMessage) -> None:
        try:
            node = self._names.validate_python(message.topic.rpartition("/")[2])
        except ValidationError:
            logger.warning("Refused a message on %r: that is no node's name", message.topic[:200])
            return
        self._deliver(node if self._name == COORDINATOR else COORDINATOR, message.payload)
