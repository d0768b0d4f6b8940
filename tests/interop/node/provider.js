// A real OpenID Connect provider on loopback. Arguments: its port, and Tacho's redirect URL.
//
// A person signs in with any password, as NAME+GROUP. An app gets a JWT by client credentials.

import { generateKeyPairSync } from "node:crypto";

import Provider from "oidc-provider";

const [port, redirect] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(`http://localhost:${port}`, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: ["for tests"] },
  clients: [
    {
      client_id: "tacho",
      client_secret: "a secret: with/odd+characters",
      redirect_uris: [redirect],
    },
    {
      client_id: "search-app",
      client_secret: "secret",
      grant_types: ["client_credentials"],
      response_types: [],
      redirect_uris: [],
    },
  ],
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  findAccount(_, id) {
    const [name, ...groups] = id.split("+");
    const claims = { sub: id, email: `${name}@example.com`, email_verified: true, groups };
    return { accountId: id, claims: () => claims };
  },
  extraTokenClaims: () => ({ team: "acme" }),
  features: {
    clientCredentials: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ scope: "", audience, accessTokenFormat: "jwt" }),
    },
  },
});

// Its own pages for development import a font from another host.
provider.use(async (context, next) => {
  await next();
  if (typeof context.body === "string") context.body = context.body.replace(/@import .*/g, "");
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
