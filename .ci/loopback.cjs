// Preload it (`node -r`) to keep a server that would listen on every interface on 127.0.0.1.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (...given) {
  const [first] = given;
  const options = first && typeof first === "object" ? first : { port: Number(first) || 0 };
  const callbacks = given.filter((each) => typeof each === "function");
  return listen.call(this, { ...options, host: "127.0.0.1" }, ...callbacks);
};
