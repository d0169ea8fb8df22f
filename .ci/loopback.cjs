// Preload it (`node -r`) to keep a server that would listen on every interface on 127.0.0.1.
// Giving `listen` a host would make it asynchronous, and some callers read the port at once.
const { Server } = require("node:net");

const bind = Server.prototype._listen2;
if (!bind) throw new Error("This Node.js binds in another way, so it cannot be kept on loopback.");
Server.prototype._listen2 = function (address, port, family, ...rest) {
  const isPipe = port === -1;
  return bind.call(this, isPipe ? address : "127.0.0.1", port, isPipe ? family : 4, ...rest);
};
