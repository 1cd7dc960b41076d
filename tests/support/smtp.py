"""A small SMTP server on this machine, which keeps the mails that it takes."""

import email
import email.policy
import socketserver
import threading


class _Session(socketserver.StreamRequestHandler):
    def handle(self):
        self._reply("220 test")
        recipients = []
        for line in self.rfile:
            verb, _, rest = line.decode().strip().partition(" ")
            if verb.upper() == "QUIT":
                return self._reply(self.server.farewell)
            if verb.upper() == "RCPT":
                recipients.append(rest[len("TO:") :].strip("<>"))
            if verb.upper() == "DATA":
                self._reply("354 go on")
                data = b"".join(each.removeprefix(b".") for each in iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append((recipients, email.message_from_bytes(data, policy=email.policy.default)))
            self._reply("550 no such user" if verb.upper() == "RCPT" and self.server.refuses else "250 ok")
        return None

    def _reply(self, text):
        self.wfile.write(f"{text}\r\n".encode())


class MailServer(socketserver.TCPServer):
    """`mails` has the recipients and the message of each."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Session)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.mails, self.refuses, self.farewell = [], False, "221 bye"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
