-- Begins a reload. It gives the lock, or nothing if another reload is under way.
-- ARGV: a token.

local LOCK_FOR = 3000

if is_locked() then
    return false
end
lock = string.format('%d:%s', now + LOCK_FOR, ARGV[4])
redis.call('HSET', ACCOUNTS, '#lock', lock)
return lock
