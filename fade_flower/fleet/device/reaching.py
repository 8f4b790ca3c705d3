"""Whether a device can reach its server, and if not, why."""

import ssl
from contextlib import closing, suppress
from pathlib import Path

import httpx

from fade_flower.errors import FadeError
from fade_flower.federation.wire.error_codes import ApiErrorCode
from fade_flower.fleet import certificates
from fade_flower.fleet.device.link import Address, Link
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.proxies import exempt_loopback, is_proxied


def address_for(device: DeviceFolder) -> Address:
    exempt_loopback(device.server)
    return Address(device.address, str(device.authority), str(device.key))


def check_registered(device: DeviceFolder) -> None:
    """Raise FadeError with the remedy, unless the server would let this device in now."""
    certificates.read_certificate(device.authority)
    try:
        with closing(Link(address_for(device))) as link:
            # The SuperLink checks the key before the interval, so a wrong one asks without joining.
            link.activate(interval=0)
    except httpx.HTTPStatusError as error:
        _check_answer(error.response, device)
    except httpx.TransportError as error:
        reason = _unreachable(error, device.address, device.path / device.FILE_NAME)
        if is_proxied(device.server):
            reason += (
                f" The call went to a proxy. To call directly, add {device.server} to no_proxy."
            )
        raise FadeError(reason) from None


def _check_answer(response: httpx.Response, device: DeviceFolder) -> None:
    code = None
    with suppress(ValueError, LookupError, TypeError):
        code = response.json()["code"]
    if code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
        return
    if code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
        raise FadeError(
            f"{device.address} does not know this key. It was revoked, or the server's copy of "
            f"the fleet lacks devices/{device.client}.pub. `fade fleet add` makes a new one."
        )
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise FadeError(
            "the server refuses this device's clock, which must be at most 5 s ahead of its own "
            "and 300 s behind. Turn on NTP on both: timedatectl set-ntp true"
        )
    raise FadeError(
        f"{device.address} answers with HTTP {response.status_code}, and not as a SuperLink. "
        "See that nothing else has the port, and look at the server's output."
    )


def _unreachable(error: BaseException, where: str, file: Path) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"the certificate of {where} is not accepted: {cause.verify_message.rstrip('.')}. "
            "Check this device's date, and that its ca.crt is from the same fleet. For another "
            "name of the server, run `fade fleet certify` there."
        )
    return (
        f"nothing answers at {where} ({error}). The server answers while `fade run --fleet` or "
        f"`fade fleet serve` runs. Check its firewall, and the address in {file}."
    )
