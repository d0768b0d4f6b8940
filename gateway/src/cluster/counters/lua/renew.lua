-- Gives running requests another lease, and enters again any that have been lost. Rates are not touched.
-- ARGV: the lease, then each request's id and entry.

local lease = tonumber(ARGV[4])
for position = 5, #ARGV, 2 do
    local id = ARGV[position]
    if redis.call('HEXISTS', ENTRIES, id) == 1 then
        redis.call('ZADD', DEADLINES, 'XX', now + lease, id)
    else
        hold(id, to_entry(ARGV[position + 1]), lease)
    end
end
save_accounts()
return 0
