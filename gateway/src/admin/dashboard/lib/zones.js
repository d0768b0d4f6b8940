// Converts between instants and the wall clock of a time zone.

/**
 * Chromium still gives these zones their former names. People look for the present ones, and a server's
 * database of zones may have only those.
 * @type {Record<string, string>}
 */
const RENAMED = {
  "Africa/Asmera": "Africa/Asmara",
  "America/Buenos_Aires": "America/Argentina/Buenos_Aires",
  "America/Catamarca": "America/Argentina/Catamarca",
  "America/Cordoba": "America/Argentina/Cordoba",
  "America/Jujuy": "America/Argentina/Jujuy",
  "America/Mendoza": "America/Argentina/Mendoza",
  "America/Coral_Harbour": "America/Atikokan",
  "America/Godthab": "America/Nuuk",
  "America/Indianapolis": "America/Indiana/Indianapolis",
  "America/Louisville": "America/Kentucky/Louisville",
  "Asia/Calcutta": "Asia/Kolkata",
  "Asia/Katmandu": "Asia/Kathmandu",
  "Asia/Rangoon": "Asia/Yangon",
  "Asia/Saigon": "Asia/Ho_Chi_Minh",
  "Atlantic/Faeroe": "Atlantic/Faroe",
  "Europe/Kiev": "Europe/Kyiv",
  "Pacific/Enderbury": "Pacific/Kanton",
  "Pacific/Ponape": "Pacific/Pohnpei",
  "Pacific/Truk": "Pacific/Chuuk",
};

const presentName = (/** @type {string} */ zone) => RENAMED[zone] ?? zone;

export const BROWSER_ZONE = presentName(Intl.DateTimeFormat().resolvedOptions().timeZone);

export const ZONES = [
  ...new Set(["UTC", BROWSER_ZONE, ...Intl.supportedValuesOf("timeZone").map(presentName).sort()]),
];

export const DAY_MS = 86_400_000;

/** @type {(zone: string) => boolean} */
export function isZone(zone) {
  try {
    return Boolean(new Intl.DateTimeFormat("en", { timeZone: zone }));
  } catch {
    return false;
  }
}

/**
 * As `2026-12-31T09:30:00`.
 * @type {(ms: number, zone: string) => string}
 */
export function wallClock(ms, zone) {
  // Swedish dates are those of ISO 8601.
  return new Date(ms).toLocaleString("sv-SE", { timeZone: zone }).replace(" ", "T");
}

/**
 * The instant at which a zone's clocks show `local`, or NaN. A time that occurs twice is the earlier, and
 * one that is skipped is moved forward, as in the gateway's calendar.
 * @type {(local: string, zone: string) => number}
 */
export function instantOf(local, zone) {
  const asUtc = Date.parse(`${local.length === 10 ? `${local}T00:00` : local}Z`);
  if (Number.isNaN(asUtc)) return NaN;
  const offsetAt = (/** @type {number} */ ms) =>
    Date.parse(`${wallClock(ms, zone)}Z`) - Math.floor(ms / 1000) * 1000;
  const candidates = [asUtc - DAY_MS, asUtc + DAY_MS].map((near) => asUtc - offsetAt(near));
  return candidates.find((ms) => ms + offsetAt(ms) === asUtc) ?? candidates[0];
}

/**
 * The date, such as `2026-12-31`, some days from today in a zone.
 * @type {(zone: string, days?: number) => string}
 */
export function dateIn(zone, days = 0) {
  const today = Date.parse(wallClock(Date.now(), zone).slice(0, 10));
  return new Date(today + days * DAY_MS).toISOString().slice(0, 10);
}

/**
 * The month, such as `2026-12`, some months from the present one in a zone.
 * @type {(zone: string, months?: number) => string}
 */
export function monthIn(zone, months = 0) {
  const [year, month] = dateIn(zone).split("-").map(Number);
  return new Date(Date.UTC(year, month - 1 + months)).toISOString().slice(0, 7);
}
