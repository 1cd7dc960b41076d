"""Writes a mail to a user from a template, and hands it to the site's sendmail or SMTP server."""

from __future__ import annotations

import contextlib
import email.policy
import email.utils
import pwd
import smtplib
import socket
from email.headerregistry import Address
from email.message import EmailMessage
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from jobcore import commands
from jobcore.errors import InputError, JobfitError
from jobcore.masking import one_line
from jobcore.site.model import MailSite
from jobfit.context import SHIPPED

_TIMEOUT_S = 30.0
_SUBJECT = "Subject:"
_POLICY = email.policy.default.clone(cte_type="7bit")


class AddressRefused(JobfitError):
    """The mail server works, but takes no mail for this user."""


def compose(site: MailSite, uid: int, template: str, **values: Any) -> EmailMessage:
    """Return the mail that a template makes of these values, and of `user`, the name of its recipient.

    The template's first line is the subject. Each value is kept to one line, so none can add a header.
    """
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        raise JobfitError(f"uid {uid} has no account on this machine, so it has no address") from None
    first_line, _, body = _render(site, template, {**values, "user": user}).partition("\n")
    if not first_line.startswith(_SUBJECT):
        raise InputError(f'{site.templates}/{template}: begin it with a line such as "{_SUBJECT} Your jobs"')
    message = EmailMessage(_POLICY)
    message["From"] = site.sender or Address("jobfit", "jobfit", site.domain or socket.gethostname())
    message["To"] = _address(user, site.domain)
    # The library would decode a user's =?...?= here, which could hide a line break.
    message["Subject"] = first_line.removeprefix(_SUBJECT).strip().replace("=?", "= ?")
    message["Date"] = email.utils.formatdate(localtime=True)
    message["Message-ID"] = email.utils.make_msgid(domain=site.domain or socket.gethostname())
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(body.lstrip("\n"))
    return message


def send(site: MailSite, message: EmailMessage) -> None:
    """Hand over a mail. Raises JobfitError if it was not taken."""
    try:
        if site.smtp:
            _send_by_smtp(*site.smtp, message)
            return
        done = commands.run([site.sendmail, "-t", "-i"], _TIMEOUT_S, input=message.as_bytes())
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip() or f"exit status {done.returncode}")
    except OSError as error:
        why = "no answer" if isinstance(error, (TimeoutError, socket.timeout)) else error.strerror or error
        way = "{}:{}".format(*site.smtp) if site.smtp else site.sendmail
        raise (AddressRefused if isinstance(error, smtplib.SMTPRecipientsRefused) else JobfitError)(
            f"cannot mail {message['To']} through {way}: {one_line(str(why))}; see `mail` in site.yaml"
        ) from None


def _send_by_smtp(host: str, port: int, message: EmailMessage) -> None:
    with contextlib.closing(smtplib.SMTP(host, port, socket.gethostname(), _TIMEOUT_S)) as server:
        sender, recipient = (message[header].addresses[0].addr_spec for header in ("From", "To"))
        if not (sender + recipient).isascii():
            raise OSError("an address has letters outside ASCII")
        # `send_message` would put a > before each line that starts with "From ".
        server.sendmail(sender, [recipient], message.as_bytes(policy=_POLICY.clone(linesep="\r\n")))
        with contextlib.suppress(OSError):  # the mail has been taken, and must not be sent again
            server.quit()


def _address(user: str, domain: str) -> Address:
    """Return a user's address. An account of a directory service may be named by its address already."""
    name, _, own_domain = user.partition("@")
    return Address(username=name, domain=own_domain or domain)


def _render(site: MailSite, template: str, values: dict[str, Any]) -> str:
    environment = SandboxedEnvironment(
        loader=jinja2.FileSystemLoader([site.templates, str(SHIPPED / "etc/mail")], encoding="utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: one_line(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    try:
        return environment.get_template(template).render(values)
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
        line = f":{error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(f"{site.templates}/{template}{line}: {error}; mend it, or remove it to use jobfit's") from None
