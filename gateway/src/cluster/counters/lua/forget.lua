-- Deletes the entries of requests whose receipts are in PostgreSQL. What they spent stays counted.
-- ARGV: their ids.
-- It gives the positions, from 0, of those that were never settled here, whose holds stay until a reload counts them.
-- It gives nothing while a reload is under way, since that may have read the ledger before they came.

if is_locked then
    return false
elseif lock then
    redis.call('HDEL', ACCOUNTS, '#lock')
end

local settled, unsettled = {}, {}
for position, text in ipairs(redis.call('HMGET', ENTRIES, unpack(ARGV, 4))) do
    if text and struct.unpack('<d', text) > 0 then
        settled[#settled + 1] = ARGV[3 + position]
    else
        unsettled[#unsettled + 1] = position - 1
    end
end
if #settled > 0 then
    redis.call('HDEL', ENTRIES, unpack(settled))
end
return unsettled
