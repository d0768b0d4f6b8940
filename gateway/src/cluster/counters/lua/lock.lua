-- Begins a reload, or gives one that has begun more time. It gives 0 if another is under way.
-- ARGV: a token, and whether it has the lock already.

local LOCK_FOR = 3000

if lock_holder ~= ARGV[4] and (is_locked or ARGV[5] == '1') then
    return 0
end
redis.call('HSET', ACCOUNTS, '#lock', string.format('%d:%s', now + LOCK_FOR, ARGV[4]))
return 1
